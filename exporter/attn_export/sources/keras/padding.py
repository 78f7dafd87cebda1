"""Find out whether a Keras model gives the same results when zeros are appended to its inputs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attn_export.data.dataset import Data
from attn_export.model.original import Forward, run_eagerly
from attn_export.sources.keras.probes import random_probe, users_probe
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import BATCH, Axis, Lengths, Role, Signature, TensorSpec
from attn_runtime.verify.measures import energy

_EXACT_DB = 90
PROBE_LENGTH = 64
# Sizes of inputs to try: a value near 1 may be negligible to a model, or may already saturate it.
_LEVELS = (1.0, 1e-3, 1e2, 3e4)


def with_padding(forward: Forward, signature: Signature, data: Data | None) -> Signature:
    axes = signature.axes
    if not any(None in spec.shape for spec in signature.outputs):
        axes = tuple(replace(axis, pads=_is_exact(forward, signature, axis, data)) for axis in axes)
    padded = [(BATCH, axis.name) for axis in axes if axis.pads]
    shapes = [spec.shape for spec in signature.inputs if spec.role is Role.MASK]

    def is_optional(spec: TensorSpec) -> bool:
        """Where the caller need not pad, the one mask may be left out, if the data shows it as 0 and 1."""
        seen = data.first_array(spec.name) if data and isinstance(data.first, dict) else None
        is_binary = seen is None or bool(np.isin(seen, (0, 1)).all())
        return spec.shape in padded and shapes.count(spec.shape) == 1 and is_binary

    specs = (spec if is_optional(spec) else replace(spec, default=None) for spec in signature.inputs)
    return replace(signature, inputs=tuple(specs), axes=axes)


def _probes(signature: Signature, lengths: Lengths, data: Data | None) -> Iterator[Arrays]:
    """The user's own first samples, and made-up ones at many levels."""
    yield from users_probe(signature, data)
    random = np.random.default_rng(0)
    has_levels = any(spec.dtype == "float32" and spec.role is Role.VALUES for spec in signature.inputs)
    for level in _LEVELS if has_levels else _LEVELS[:1]:
        probe = random_probe(signature, lengths, level, random)
        yield probe
    if ids := [spec.name for spec in signature.inputs if spec.role is Role.TOKENS and spec.length_axes]:
        # A zero id among real ones. Keras's attention gives it the mean of all positions, padding included.
        yield probe | {name: np.where(np.indices(probe[name].shape)[1] == 1, 0, probe[name]) for name in ids}


def _at_real_tokens(signature: Signature, feed: Arrays, outputs: Arrays) -> Arrays:
    ids = {
        spec.shape[1]: feed[spec.name]
        for spec in signature.inputs
        if spec.role is Role.TOKENS and len(spec.shape) == 2
    }
    by_token = (
        spec
        for spec in signature.outputs
        if spec.shape[1:2] and spec.shape[1] in ids and 1 in spec.length_axes
    )
    return outputs | {spec.name: outputs[spec.name][ids[spec.shape[1]] != 0] for spec in by_token}


def _is_exact(forward: Forward, signature: Signature, axis: Axis, data: Data | None) -> bool:
    index, full = signature.axes.index(axis), min(axis.lengths[0], PROBE_LENGTH)
    probe_lengths = tuple(min(one.lengths[0], PROBE_LENGTH) for one in signature.axes)
    for probe in _probes(signature, probe_lengths, data):
        own = signature.lengths_of(probe)
        for real in {min(size, own[index]) for size in (full // 2, full - 1, 1)} - {0}:
            short, long = ((*own[:index], size, *own[index + 1 :]) for size in (real, full))
            feed = inputs.trim(signature, signature.inputs, probe, short)
            try:
                expected = run_eagerly(forward, feed)
                padded = run_eagerly(forward, inputs.pad(signature, feed, long))
                padded = inputs.trim(signature, signature.outputs, padded, short)
                errors = {name: padded[name].astype(float) - array for name, array in expected.items()}
                errors = _at_real_tokens(signature, feed, errors)
            except Exception:  # a model that cannot take these lengths cannot be padded to them
                return False
            # A level at which the model itself overflows shows nothing.
            finite = [name for name, array in expected.items() if np.isfinite(array).all()]
            if not all(
                energy(errors[name]) <= energy(expected[name]) * 10 ** (-_EXACT_DB / 10) for name in finite
            ):
                return False
    return full > 1
