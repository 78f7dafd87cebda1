"""Rewrites that need the data's statistics. The function stays as it is."""

from collections.abc import Mapping

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.evaluation import evaluate
from attn_export.integer.graph import PRODUCTS, IntegerGraph, Node
from attn_export.integer.simplify import simplified
from attn_runtime.arrays import Array, Arrays
from attn_runtime.inputs import by_channel

# Between the deviations of raw channels. More would leave the loud ones' weights too few steps.
MAX_SPREAD = 8
MAX_VARIANCE_RATIO, FLOOR_SHARE = 12, 1 / 100


def _tokens(graph: IntegerGraph, feed: Arrays, wanted: set[Node]) -> Mapping[Node, Array]:
    return {node: by_channel(np.asarray(value)) for node, value in evaluate(graph, feed) if node in wanted}


def _levelled(x: Node, tokens: Array) -> Node:
    """Raw channels, brought to one level and back. The way back then folds into the weights."""
    deviations = tokens.std(0, np.float64)
    if not deviations.any() or deviations.max() <= MAX_SPREAD * np.quantile(deviations[deviations > 0], 0.1):
        return x
    steps = np.exp2(np.rint(np.log2(np.maximum(deviations, deviations.max() / 4096))))
    steps = np.where(deviations > 0, steps, steps.max())
    centre = np.rint(tokens.mean(0, np.float64) / steps) * steps
    x = ops.binary("add", x, ops.constant(-centre)) if centre.any() else x
    return ops.affine(ops.binary("mul", x, ops.constant(1 / steps)), steps, centre)


def centred_on_data(graph: IntegerGraph, feed: Arrays) -> IntegerGraph:
    """Level raw inputs, and take the mean out of keys (softmax ignores it) and values (weights sum to 1)."""
    raw: set[Node] = set()
    for node in graph.nodes:
        is_plain = node.kind not in (*PRODUCTS, "norm", "gather")
        if is_plain and all(one in raw or one.is_discrete for one in node.inputs) and not node.is_discrete:
            raw.add(node)
    first = {
        node for node in raw if any(one and one.kind in ("linear", "conv") for one in graph.readers[node])
    }
    attended = {one for node in graph.nodes if node.kind == "attention" for one in node.inputs[1:3]}
    tokens = _tokens(graph, feed, first | attended)
    levelled: dict[Node, Node] = {}

    def change(old: Node, new: Node) -> Node:
        if old.kind in ("linear", "conv") and old.inputs[0] in first:
            (x,) = old.inputs
            if x not in levelled:
                levelled[x] = _levelled(new.inputs[0], tokens[x])
            return new.reading(levelled[x])
        if old.kind != "attention":
            return new
        query, *others = new.inputs
        means = [tokens[one].mean(0) for one in old.inputs[1:3]]
        key, value = (ops.affine(one, 1, -mean) for one, mean in zip(others, means, strict=False))
        return ops.affine(new.reading(query, key, value, *others[2:]), 1, means[1])

    return simplified(graph.rewritten(change))


def norm_floors(graph: IntegerGraph, feed: Arrays) -> dict[Node, float]:
    """For each norm whose tokens differ much in variance, the floor of a first step."""
    norms = [node for node in graph.nodes if node.kind == "norm"]
    tokens, floors = _tokens(graph, feed, {node.inputs[0] for node in norms}), {}
    for node in norms:
        (epsilon, centres), x = node.option, tokens[node.inputs[0]]
        variances = epsilon + (x.var(1) if centres else np.square(x).mean(1))
        if variances.max() > MAX_VARIANCE_RATIO * np.quantile(variances, 0.005):
            floors[node] = float(variances.max()) * FLOOR_SHARE
    return floors
