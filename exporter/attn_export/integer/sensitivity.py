"""What rounding and clipping each tensor would cost the model's outputs.

The gradient of a random direction of the outputs gives that for all tensors at once. Errors are shares of
the outputs' variation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.integer.evaluation import compute, evaluate, rows_of, softmax
from attn_export.integer.graph import Grid, IntegerGraph, Node
from attn_export.model.original import Tensor, Tensors
from attn_export.model.tracing import LayerError
from attn_runtime.arrays import Array, Arrays
from attn_runtime.verify.measures import energy

SHRINKS = np.array([1, 0.88, 0.77, 0.67, 0.58, 0.5, 0.43, 0.36, 0.3, 0.24, 0.18, 0.12], np.float32)
HIDDEN_GAP = 8.0  # a hidden key takes the lowest score, which may have to lie this far under the others
MAX_HESSIAN = 4096  # rows of a kernel

Objective = Callable[[Tensors], Tensor]  # the outputs -> their sum along a random direction


@dataclass
class Profile:
    """Of one tensor."""

    ends: Array  # its lowest and highest value, with 0 between them
    mean: Any = 0.0  # of a product's rows
    gain: float = 0.0  # the outputs' error for each unit of noise in every value
    gains: dict[Node | None, float] = field(default_factory=lambda: defaultdict(float))  # by reader
    clipping: Array = field(
        default_factory=lambda: np.zeros((2, len(SHRINKS)))
    )  # the error, if an end moves in
    hessian: Any = 0.0  # of a product's kernel, over its rows
    column_gains: Any = (
        0.0  # likewise, the error for each unit of noise in a column's weights, or in an input's channel
    )
    shares_scale: bool = False  # the planner gives all its columns one scale

    def narrow(self) -> tuple[Grid, float]:
        """The best int8 grid, and its error."""
        low, high = self.ends[:, None] * SHRINKS
        rounding = self.gain / 12 * ((high - low[:, None]) / 255) ** 2
        errors = rounding + self.clipping[0, :, None] + self.clipping[1]
        first, second = np.unravel_index(errors.argmin(), errors.shape)
        return Grid.covering(float(low[first]), float(high[second]), 8), float(errors.min())


def ranges(graph: IntegerGraph, feeds: Iterable[Arrays], typical: Arrays) -> dict[Node, Profile]:
    profiles = {node: Profile(np.zeros(2)) for node in graph.nodes}
    for feed in feeds:
        for node, value in evaluate(graph, feed):
            array, ends = np.asarray(value), profiles[node].ends
            ends[:] = min(ends[0], array.min()), max(ends[1], array.max())
    for node, value in evaluate(graph, typical):
        for reader in graph.readers[node]:
            if reader and reader.kind in ("linear", "conv"):
                profiles[reader].mean = rows_of(reader, value).mean((0, 1))
    for node in graph.nodes:
        if node.kind == "rsqrt" and profiles[node.inputs[0]].ends[0] < 0:
            raise LayerError(
                f"layer {node.layer!r} cannot be integer-only: it divides by values that can be negative. "
                "Replace it, move its work outside the model, or export with --int8."
            )
        if node.kind == "softmax" and node.inputs[1:]:
            profiles[node.inputs[0]].ends[0] -= HIDDEN_GAP / node.option
    return profiles


def _by_sample(gradient: Array, change: Any) -> Array:
    return np.einsum("ij,ij->i", gradient.reshape(len(gradient), -1), np.reshape(change, (len(gradient), -1)))


def _clipping(profile: Profile, value: Array, gradient: Array) -> Iterator[tuple[int, int, Array]]:
    """Each sample's first-order error for each end and shrink. A sample's clipped values err together."""
    value, gradient = value.reshape(len(value), -1), gradient.reshape(len(value), -1)
    # One pass sums by sample, and by hundredth of the way to each end. Bins from 100 on are above 0.
    low, high = (np.float32(100 / abs(end)) if end else 0 for end in profile.ends)
    bins = (np.minimum(value, 0) * low + np.maximum(value, 0) * high + 100).clip(0, 199).astype(np.intp)
    bins += 200 * np.arange(len(value))[:, None]
    sums = [np.bincount(bins.ravel(), one.ravel(), 200 * len(value)) for one in (gradient, gradient * value)]
    for side, end in enumerate(profile.ends):
        outwards = np.reshape(sums, (2, -1, 2, 100))[:, :, side, :: 1 if side else -1]
        for index, shrink in enumerate(SHRINKS):
            gradients, products = outwards[..., round(100 * shrink) :].sum(-1)
            yield side, index, end * shrink * gradients - products


def _clipping_through(
    profile: Profile, reader: Node, inputs: Sequence[Tensor], exact: Tensor, gradient: Array
) -> Iterator[tuple[int, int, Array]]:
    """The same for a softmax's or a sigmoid's input, where the gradient says little about a large change."""
    for side, end in enumerate(profile.ends):
        for index, limit in enumerate(map(float, end * SHRINKS)):
            clipped = (tf.maximum, tf.minimum)[side](inputs[0], limit)
            if reader.kind == "softmax" and not side:
                changed = softmax(reader, clipped, inputs[1] if inputs[1:] else None, limit)
            else:
                changed = compute(reader, clipped, *inputs[1:])
            yield side, index, _by_sample(gradient, changed - exact)


def gradients_of(
    graph: IntegerGraph, feed: Arrays, objective: Objective
) -> tuple[dict[Node, Tensor], dict[Any, Array]]:
    """Every node's value; and the gradient for each node, and for each (node, reader)."""
    edges: dict[tuple[Node, Node], Tensor] = {}

    def step(node: Node, *inputs: Tensor) -> Tensor:
        for source, value in zip(node.inputs, inputs, strict=False):
            edges[source, node] = tf.identity(value) if graph.readers[source][1:] else value
        value = compute(node, *([edges[source, node] for source in node.inputs] or inputs))
        if node.kind in ("input", "gather"):
            tape.watch(value)
        return value

    with tf.GradientTape() as tape:
        values = dict(evaluate(graph, feed, step))
        target = objective({name: values[node] for name, node in graph.outputs.items()})
    sources: dict[Any, Tensor] = {key: one for key, one in edges.items() if not key[0].is_discrete}
    sources |= {node: one for node, one in values.items() if not node.is_discrete}
    found = tape.gradient(target, list(sources.values()), unconnected_gradients="zero")
    return values, {
        key: np.asarray(tf.convert_to_tensor(one)) for key, one in zip(sources, found, strict=True)
    }


def _note_weights(node: Node, profile: Profile, source: Tensor, gradient: Array, share: float) -> None:
    """A sample's tokens all meet the same weights, so their errors add up before they are squared."""
    rows = rows_of(node, source) - profile.mean
    for own, upstream in zip(
        np.array_split(rows, -(-len(rows) // 16)), np.array_split(gradient, -(-len(rows) // 16)), strict=True
    ):
        by_weight = (
            upstream.reshape(len(own), -1, node.shape[-1]).transpose(0, 2, 1) @ own
        )  # [samples, out, in]
        profile.column_gains += share * np.square(by_weight).sum((0, 2))
        if len(node.values) <= MAX_HESSIAN:
            flat = by_weight.reshape(-1, len(node.values))
            profile.hessian += share * (flat.T @ flat)


def observe(
    graph: IntegerGraph,
    profiles: Mapping[Node, Profile],
    feed: Arrays,
    objective: Objective,
    share: float,
    is_typical: bool,
) -> None:
    """Add a batch to the profiles, each sample with this `share`. An unlike one counts only clipping."""
    values, gradients = gradients_of(graph, feed, objective)
    for node in (one for one in graph.nodes if not one.is_discrete):
        profile, value, gradient = profiles[node], np.asarray(values[node]), gradients[node]
        reader, *others = graph.readers[node]
        errors: Iterable[tuple[int, int, Array]] = ()
        if reader and not others and reader.kind in ("softmax", "sigmoid", "tanh"):
            inputs = [values[one] for one in reader.inputs]
            errors = _clipping_through(profile, reader, inputs, values[reader], gradients[reader])
        elif node.kind in ("reshape", "transpose") and len(graph.readers[node.inputs[0]]) == 1:
            profile.clipping = profiles[node.inputs[0]].clipping  # the same values
        else:
            errors = _clipping(profile, value, gradient)
        for side, index, error in errors:
            profile.clipping[side, index] += share * float(error @ error)
        if not is_typical:
            continue
        moved = value != 0  # every grid has an exact 0
        profile.gain += (gain := share * energy(gradient * moved))
        for one in graph.readers[node]:
            profile.gains[one] += share * energy(gradients[node, one] * moved) if one and others else gain
        if node.kind == "input":
            profile.column_gains += share * np.square(gradient).reshape(
                -1, node.shape[-1] if node.shape[1:] else 1
            ).sum(0)
        if node.kind in ("linear", "conv"):
            upstream = gradient if node.ceiling is None else gradient * moved
            _note_weights(node, profile, values[node.inputs[0]], upstream, share)
