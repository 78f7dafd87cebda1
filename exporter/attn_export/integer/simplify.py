"""Fold scales, shifts, reshapes and ReLUs into their neighbours. The function stays as it is."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import PRODUCTS, IntegerGraph, Node

IsAlone = Callable[[Node], bool]  # whether a node has one reader
PER_VALUE = ("relu", "gelu", "sigmoid", "tanh", "rsqrt", "leaky_relu")


def keeps_channels(node: Node) -> bool:
    """Whether it only moves or averages whole tokens."""
    if node.kind == "transpose":
        return bool(node.option[-1] == len(node.shape) - 1)
    return node.kind in ("reshape", "slice", "mean") and node.shape[-1:] == node.inputs[0].shape[-1:]


def _by_channel(node: Node) -> bool:
    """Whether it is an affine that treats all tokens alike."""
    return (
        node.kind == "affine"
        and max(node.values.ndim, node.bias.ndim) < 2
        and node.shape == node.inputs[0].shape
    )


def _is_open(node: Node, is_alone: IsAlone) -> bool:
    """Whether it is a product whose weights and bias are free to change."""
    return node.kind in PRODUCTS and node.ceiling is None and is_alone(node)


def _into_source(node: Node, is_alone: IsAlone) -> Node | None:
    """An affine goes into the weights that made its input."""
    (x,), scale, shift = node.inputs, node.values, node.bias
    if x.kind == "reshape" and is_alone(x) and x.inputs[0].kind in (*PRODUCTS, "gather"):
        inner = x.inputs[0]
        if node.shape == x.shape and is_alone(inner):
            parts = (np.broadcast_to(one, x.shape).reshape(inner.shape) for one in (scale, shift))
            moved = ops.affine(inner, *parts)
            folded = _into_source(moved, is_alone)
            return folded and ops.reshape(folded, x.shape)
    is_table = x.kind == "gather" and x.values.ndim == 2 and is_alone(x) and not x.is_mask
    if not (is_table or _is_open(x, is_alone)) or scale.ndim > 1 or node.shape != x.shape:
        return None
    common = shift if shift.ndim < 2 else 0.0
    if (scale == 1).all() and shift.ndim > 1:
        return None
    if is_table:
        return ops.affine(replace(x, values=x.values * scale + common), 1, shift - common)
    return ops.affine(replace(x, values=x.values * scale, bias=x.bias * scale + common), 1, shift - common)


def _into_product(node: Node, is_alone: IsAlone) -> Node | None:
    """An affine, or another product, goes into the weights that read it."""
    (x,) = node.inputs
    follows = node.kind == "linear" and node.shape[-1] > 1 and _is_open(x, is_alone) and x.kind != "depthwise"
    if follows and len(x.values) * node.shape[-1] <= x.values.size + node.values.size:
        merged = {"values": x.values @ node.values, "bias": x.bias @ node.values + node.bias}
        return replace(
            node, kind=x.kind, inputs=x.inputs, option=x.option, layer=node.layer or x.layer, **merged
        )
    if not _by_channel(x):
        return None
    channels, scale = x.shape[-1], np.broadcast_to(x.values, x.shape[-1])
    if node.option and np.any(node.option.margins(x.shape)) and x.bias.any():  # the padding gets no shift
        if not scale.all() or (scale == 1).all():
            return None
        source, shift = ops.affine(x.inputs[0], 1, x.bias / scale), np.zeros(channels)
    else:
        source, shift = x.inputs[0], np.broadcast_to(x.bias, channels)
    if node.kind == "depthwise":
        scale, shift = (one.repeat(node.shape[-1] // channels) for one in (scale, shift))
        return replace(
            node, inputs=(source,), values=node.values * scale, bias=node.bias + node.values.sum(0) * shift
        )
    scale, shift = (np.tile(one, len(node.values) // channels) for one in (scale, shift))
    return replace(
        node, inputs=(source,), values=node.values * scale[:, None], bias=node.bias + shift @ node.values
    )


def _sum(node: Node, is_alone: IsAlone) -> Node | None:
    """A shift on one side goes into the bias on the other."""
    for one, other in (node.inputs, node.inputs[::-1]):
        if (
            _by_channel(one)
            and one.bias.any()
            and _is_open(other, is_alone)
            and other.shape[-1] == one.shape[-1]
        ):
            return node.reading(
                ops.affine(one.inputs[0], one.values), replace(other, bias=other.bias + one.bias)
            )
    return None


def _mean(node: Node, is_alone: IsAlone) -> Node | None:
    """Averaging first leaves a last product one token instead of all."""
    (x,) = node.inputs

    def mean(one: Node) -> Node:
        return replace(node, inputs=(one,), shape=(*node.shape[:-1], one.shape[-1]))

    if x.kind == "linear" and _is_open(x, is_alone):
        return replace(x, inputs=(mean(*x.inputs),), shape=node.shape)
    is_plain_sum = x.kind == "add" and x.ceiling is None and x.inputs[0].shape == x.inputs[1].shape
    if (
        is_plain_sum
        and is_alone(x)
        and any(one.kind == "linear" and _is_open(one, is_alone) for one in x.inputs)
    ):
        return replace(x, inputs=tuple(map(mean, x.inputs)), shape=node.shape)
    return None


def _rule(node: Node, is_alone: IsAlone) -> Node | None:
    if not node.inputs:
        return None
    x, kind = node.inputs[0], node.kind
    if kind == "affine":
        if x.kind in ("affine", "constant"):
            return ops.affine(x, node.values, node.bias)
        return _into_source(node, is_alone)
    if kind == "reshape" and (x.kind == "reshape" or x.shape == node.shape):
        return ops.reshape(x, node.shape)
    if kind == "transpose" and x.kind == "transpose":
        return ops.transpose(x, node.option)
    if _by_channel(x) and (keeps_channels(node) or kind == "avg_pool"):
        return ops.affine(node.reading(*x.inputs), x.values, x.bias)
    if (
        x.kind == "reshape"
        and is_alone(x)
        and (kind in PER_VALUE or (kind == "linear" and keeps_channels(x)))
    ):
        (inner,) = x.inputs
        shape = inner.shape if kind in PER_VALUE else (*inner.shape[:-1], node.shape[-1])
        if kind in PER_VALUE or len(inner.shape) > 1:
            return ops.reshape(replace(node, inputs=(inner,), shape=shape), node.shape)
    if kind == "relu" and x.kind in (*PRODUCTS, "add") and x.ceiling is None and is_alone(x):
        return replace(x, ceiling=node.ceiling)
    if kind == "softmax" and ops.is_scalar_affine(x) and x.values > 0:
        return replace(node, inputs=(*x.inputs, *node.inputs[1:]), option=node.option * float(x.values))
    if kind == "slice" and x.kind == "linear" and node.shape[:-1] == x.shape[:-1]:
        return columns(x, node.option[-1])
    if kind in PRODUCTS:
        return _into_product(node, is_alone)
    return {"add": _sum, "mean": _mean}[kind](node, is_alone) if kind in ("add", "mean") else None


def columns(x: Node, span: range) -> Node:
    """Some channels. Those of a product are computed apart, so that they get a grid of their own."""
    if x.kind != "linear" or len(span) == x.shape[-1]:
        return ops.part(x, -1, span)
    return replace(x, shape=(*x.shape[:-1], len(span)), values=x.values[:, span], bias=x.bias[span])


def simplified(graph: IntegerGraph) -> IntegerGraph:
    while True:
        alone: set[Node] = set()

        def step(old: Node, new: Node, graph: IntegerGraph = graph, alone: set[Node] = alone) -> Node:
            better = _rule(new, alone.__contains__)
            if better is None and len(graph.readers[old]) == 1:
                alone.add(new)
            return better or new

        before, graph = graph, graph.rewritten(step)
        if graph.outputs == before.outputs:
            return graph
