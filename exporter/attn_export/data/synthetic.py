"""Made-up inputs, for checking parity when the user gave no data. They never calibrate anything."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

import numpy as np

from attn_export.original import Original
from attn_runtime.arrays import Array, Arrays
from attn_runtime.manifest import TensorSpec


def synthetic_samples(original: Original, seed: int) -> Iterator[Arrays]:
    """An endless stream that visits each length in turn, with padding in every other round."""
    random, signature = np.random.default_rng(seed), original.signature
    for turn in count():
        for length in signature.lengths:
            real_share = random.uniform(0.5, 1) if turn % 2 else 1.0
            yield {spec.name: _draw(original, spec, length, real_share, random) for spec in signature.inputs}


def _draw(
    original: Original, spec: TensorSpec, length: int, real_share: float, random: np.random.Generator
) -> Array:
    shape, is_mask = spec.sized(1, length), "mask" in spec.name.lower()
    values: Array
    if is_mask:
        values = np.ones(shape)
    elif spec.limit or np.dtype(spec.dtype).kind != "f":
        values = random.integers(0, spec.limit or (256 if spec.dtype == "uint8" else 2), shape)
    else:
        values = random.random(shape) if original.uniform_inputs else random.standard_normal(shape)
    if len(shape) > 1 and (is_mask or spec.limit or (spec.seq_axes and original.signature.pads)):
        tokens_first = np.moveaxis(values, -1 if is_mask or spec.limit else spec.seq_axes[0], 0)
        tokens_first[max(round(len(tokens_first) * real_share), 1) :] = 0
    return values.astype(spec.dtype)
