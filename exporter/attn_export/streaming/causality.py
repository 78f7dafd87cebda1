"""Show that a model is causal, by changing the future and watching the past."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.data.synthetic import synthetic_samples
from attn_export.model.original import Original
from attn_export.model.patches import recorded_calls, walk
from attn_export.model.tracing import LayerError
from attn_export.streaming.full_graph import MAKE_CAUSAL, looking_ahead
from attn_export.streaming.graphs import Trace
from attn_export.streaming.sequences import Sequences
from attn_export.streaming.values import Chunk
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.hops import Hops, Pace
from attn_runtime.bundle.signature import Role

TOLERANCE = 1e-4  # of the values' size; some kernels' rounding depends on their neighbours
PADDED = (Role.MASK, Role.TOKENS)


def _probes(
    original: Original, sequences: Sequences, hops: Hops, padding: float | None
) -> Iterator[tuple[Arrays, Arrays, int]]:
    """Two inputs, and how many positions they share. The last of those may be a `padding` value."""
    graphs, length = len(original.signature.graphs), sequences.length
    first, other = islice(synthetic_samples(original, 0), graphs - 1, 3 * graphs, 2 * graphs)
    for shared in sorted({1, length // 2 | 1, length - hops.size} - {0, length}):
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


def _differ(one: Array, other: Array, positions: int) -> bool:
    one, other = (np.asarray(array[:1, :positions], np.float64) for array in (one, other))
    return bool(np.linalg.norm(one - other) > TOLERANCE * np.linalg.norm(one))


def _first_tensor(result: Any) -> Any:
    return next(filter(tf.is_tensor, keras.tree.flatten(result)), None)


def _layer_paces(trace: Trace) -> dict[tuple[str, int], Pace]:
    """Of each call of a layer that returns a sequence, by the layer's path and the call's number."""
    paces = {}
    for path, uses in trace.step.graph.recording.uses.items():
        for number, use in enumerate(uses):
            tensor = _first_tensor(use.result)
            chunk = None if tensor is None else trace.values.get(tensor.ref())
            is_current = isinstance(chunk, Chunk) and chunk.whole_for is None and chunk.axis == 1
            if isinstance(chunk, Chunk) and is_current and chunk.shape[1] == chunk.clock.length:
                paces[path, number] = chunk.clock.pace
    return paces


def _by_layer(original: Original, feed: Arrays) -> tuple[Arrays, dict[tuple[str, int], Any]]:
    """The outputs, and the result of each call of a layer, in the order in which they finish."""
    with recorded_calls(walk(original.root)) as calls:
        outputs = original.run(original.forward, feed)
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    return outputs, {(path, next(numbers[path])): _first_tensor(result) for path, _, result in calls}


def _leak(
    original: Original, sequences: Sequences, trace: Trace, padding: float | None
) -> tuple[str, int] | None:
    """The first layer whose results change with later inputs, and how many of its positions were watched.

    An answer changes with every input, so for one the sequences that it is made from are watched.
    """
    paces = _layer_paces(trace)
    outputs = {name: one.clock.pace for name, one in trace.results.items() if isinstance(one, Chunk)}
    for one, other, shared in _probes(original, sequences, trace.step.hops, padding):
        (before, layers), (after, other_layers) = (_by_layer(original, feed) for feed in (one, other))
        counts = {key: paces[key].count(shared) for key in layers if key in paces}
        leaks = [(key[0], n) for key, n in counts.items() if _differ(layers[key], other_layers[key], n)]
        if any(_differ(before[name], after[name], pace.count(shared)) for name, pace in outputs.items()):
            return next(iter(leaks), (original.root.name, shared))
        if leaks and len(outputs) < len(trace.results):
            return leaks[0]
    return None


def require_causal(original: Original, sequences: Sequences, trace: Trace) -> None:
    if leak := _leak(original, sequences, trace, padding=None):
        path, positions = leak
        reason = f"its results up to position {positions - 1} change with later inputs"
        raise looking_ahead(
            f"layer {path!r}", reason, "Add --causal" if original.is_one_layer else MAKE_CAUSAL
        )


def inputs_that_refuse_padding(original: Original, sequences: Sequences, trace: Trace) -> set[str]:
    """The inputs in which a stream cannot take padding.

    Keras's attention gives a padded position the mean of all values, those to come too.
    """
    masking = {
        path: one for path, one in walk(original.root).items() if isinstance(one, keras.layers.Masking)
    }
    for path, layer in masking.items():
        if layer.mask_value and _leak(original, sequences, trace, layer.mask_value):
            raise LayerError(
                f"the model looks ahead at the positions that layer {path!r} masks, and --stream needs a "
                "causal one. Build it without that layer, as a stream has no padding, and load its weights."
            )
    padded = {spec.name for spec in sequences.inputs if spec.role in PADDED or masking}
    return padded if padded and _leak(original, sequences, trace, 0) else set()
