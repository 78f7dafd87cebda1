"""Inputs on which a Keras model is run to find out how it behaves."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from attn_export.data.dataset import Data
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Lengths, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError


def users_probe(signature: Signature, data: Data | None) -> Iterator[Arrays]:
    """One batch of the user's first samples, if they are arrays that fit."""
    if data and not data.is_text:
        with suppress(AttnError):  # data that does not fit is reported when it is read
            named, _ = inputs.with_batch_axis(signature, data.first)
            real, rows, _ = inputs.validate(signature, inputs.take_rows(named, slice(signature.batch)))
            yield inputs.take_rows(real, np.arange(signature.batch) % rows)


def random_probe(
    signature: Signature, lengths: Lengths, level: float, random: np.random.Generator, varied: bool = False
) -> Arrays:
    """One batch with no padding. Floats are near `level`, and bytes are 1, unless both are `varied`."""

    def values(spec: TensorSpec) -> Array:
        shape = signature.shape(spec, signature.batch, lengths)
        if spec.limit:
            return random.integers(min(1, spec.limit - 1), spec.limit, shape)
        if spec.role is not Role.MASK and spec.dtype == "float32":
            return level * (random.normal(size=shape) if varied else 0.5 + random.random(shape))
        if spec.role is not Role.MASK and spec.dtype == "uint8" and varied:
            return random.integers(1, 256, shape)
        return np.ones(shape)

    return {spec.name: values(spec).astype(spec.dtype) for spec in signature.inputs}
