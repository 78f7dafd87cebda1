"""Show that a model is causal, by changing the future and watching the past."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.data.synthetic import synthetic_samples
from attn_export.model.original import Original
from attn_export.model.patches import recorded_calls, walk
from attn_export.model.tracing import LayerError
from attn_export.streaming.graphs import Sequences
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role

TOLERANCE = 1e-4  # of the values' size; some kernels' rounding depends on their neighbours
PADDED = (Role.MASK, Role.TOKENS)


def _probes(
    original: Original, sequences: Sequences, padding: float | None
) -> Iterator[tuple[Arrays, Arrays, int]]:
    """Two inputs, and how many positions they share. The last of those may be a `padding` value."""
    graphs, length = len(original.signature.graphs), sequences.length
    first, other = islice(synthetic_samples(original, 0), graphs - 1, 3 * graphs, 2 * graphs)
    for shared in sorted({1, length // 2 | 1, length - 1} - {length}):
        one = {name: array.copy() for name, array in first.items()}
        changed = dict(one)
        for spec in sequences.inputs:
            own, future = one[spec.name], other[spec.name]
            if spec.role in PADDED:
                future = np.maximum(future, 1)
                own[own == 0] = 1
            elif np.array_equal(own, future):
                future = 1 - future
            if padding is not None:
                own[:, shared - 1] = 0 if spec.role in PADDED else padding
            changed[spec.name] = np.concatenate([own[:, :shared], future[:, shared:]], 1).astype(own.dtype)
        yield one, changed, shared


def _differ(one: Array, other: Array, shared: int) -> bool:
    one, other = (np.asarray(array[:1, :shared], np.float64) for array in (one, other))
    return bool(np.linalg.norm(one - other) > TOLERANCE * np.linalg.norm(one))


def _leak(
    original: Original, sequences: Sequences, padding: float | None
) -> tuple[Arrays, Arrays, int] | None:
    for one, other, shared in _probes(original, sequences, padding):
        before, after = (original.run(original.forward, feed) for feed in (one, other))
        if any(_differ(before[spec.name], after[spec.name], shared) for spec in sequences.outputs):
            return one, other, shared
    return None


def _calls(original: Original, feed: Arrays, length: int) -> list[tuple[str, list[Array], list[Array]]]:
    """The sequences that each layer takes and gives, in the order in which the layers finish."""

    def sequences_in(structure: Any) -> list[Array]:
        tensors = filter(tf.is_tensor, keras.tree.flatten(structure))
        return [np.asarray(one) for one in tensors if one.shape[1:2] == [length] and len(one.shape) <= 4]

    with recorded_calls(walk(original.root)) as calls:
        original.run(original.forward, feed)
    return [(path, sequences_in(given), sequences_in(result)[:1]) for path, given, result in calls]


def require_causal(original: Original, sequences: Sequences) -> None:
    leak = _leak(original, sequences, padding=None)
    if leak is None:
        return
    *feeds, shared = leak
    differ = partial(_differ, shared=shared)
    pairs = zip(*(_calls(original, feed, sequences.length) for feed in feeds), strict=True)
    culprits = (
        path
        for (path, given, made), (_, other_given, other_made) in pairs
        if given and not any(map(differ, given, other_given)) and any(map(differ, made, other_made))
    )
    path = next(culprits, original.root.name)
    advice = (
        "Add --causal"
        if original.is_one_layer
        else "Make it causal (use_causal_mask=True, padding='causal', no pooling over time) and train again"
    )
    raise LayerError(
        f"layer {path!r} looks ahead: its results up to position {shared - 1} change with later inputs, and "
        f"--stream needs a causal model. {advice}, or export without --stream."
    )


def inputs_that_refuse_padding(original: Original, sequences: Sequences) -> set[str]:
    """The inputs in which a stream cannot take padding.

    Keras's attention gives a padded position the mean of all values, those to come too.
    """
    masking = {
        path: one for path, one in walk(original.root).items() if isinstance(one, keras.layers.Masking)
    }
    for path, layer in masking.items():
        if layer.mask_value and _leak(original, sequences, layer.mask_value):
            raise LayerError(
                f"the model looks ahead at the positions that layer {path!r} masks, and --stream needs a "
                "causal one. Build it without that layer, as a stream has no padding, and load its weights."
            )
    padded = {spec.name for spec in sequences.inputs if spec.role in PADDED or masking}
    return padded if padded and _leak(original, sequences, 0) else set()
