"""Spell norms, GELU and attention in operations that have integer kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.evaluation import EXP_SHIFT, EXP_SLOPE, QUICK_GELU
from attn_export.integer.graph import IntegerGraph, Node
from attn_export.integer.simplify import columns, simplified
from attn_export.quantize.plan import Window

GELU_LINEAR, GELU_CUBIC = 1.5957691, 0.0713548  # the tanh form, as a sigmoid


@dataclass(frozen=True)
class Style:
    """The forms that cost more, and are used where they are worth it."""

    head_by_head: bool = False  # only one head's scores are in memory at a time, and each has its own grids
    spelled_softmax: bool = False  # fewer cycles on an NPU, in more memory
    cubic_gelu: bool = False
    two_step_norms: bool = False  # for tokens that are far quieter than others
    two_part_weights: bool = False  # attention weights as a fine and a coarse int8


def _norm(node: Node, floor: float | None) -> Node:
    """An integer rsqrt is coarse for small inputs. A first step with a `floor` brings the tokens closer."""
    (x,), (epsilon, centres) = node.inputs, node.option
    mean = np.full((x.shape[-1], 1), 1 / x.shape[-1])
    x = ops.binary("sub", x, ops.linear(x, mean)) if centres else x
    variance = ops.linear(ops.binary("mul", x, x), mean, epsilon + (floor or 0))
    if floor:
        first = ops.unary("rsqrt", variance)
        x, root = ops.binary("mul", x, first), ops.affine(first, epsilon**0.5)
        variance = ops.binary("add", ops.linear(ops.binary("mul", x, x), mean), ops.binary("mul", root, root))
    return ops.binary("mul", x, ops.unary("rsqrt", variance))


def _gelu(node: Node, is_cubic: bool) -> Node:
    factor = GELU_CUBIC ** (1 / 3) if is_cubic else QUICK_GELU  # the weights on both sides take it
    x = ops.affine(node.inputs[0], factor)
    if is_cubic:
        gate = ops.unary(
            "sigmoid", ops.binary("mul", x, ops.affine(ops.binary("mul", x, x), 1, GELU_LINEAR / factor))
        )
    else:
        gate = ops.unary("sigmoid", x, "gelu")
    return ops.affine(ops.binary("mul", x, gate), 1 / factor)


def _spelled_softmax(query: Node, key: Node) -> Node:
    """Attention weights in half the NPU cycles of SOFTMAX. Far below 0, a sigmoid is the exponential."""
    scores = ops.matmul(key, query)  # with the queries as channels, a pooling or a convolution runs over keys
    shape, over_keys = scores.shape, Window((1, key.shape[-2]))
    scores = ops.reshape(scores, (1, *shape)[-4:])
    top = ops.affine(ops.windowed("max_pool", scores, over_keys), 1, EXP_SHIFT)
    powers = ops.unary("sigmoid", ops.binary("sub", scores, top), "exp")
    root = ops.unary("rsqrt", ops.windowed("depthwise", powers, over_keys, np.ones(shape[-2:])))
    return ops.swap(ops.reshape(ops.binary("mul", powers, ops.binary("mul", root, root)), shape))


def _context(query: Node, key: Node, value: Node, keep: Node | None, style: Style) -> Node:
    """`value` has its keys last."""
    in_two_parts = style.two_part_weights
    weights = (
        _spelled_softmax(query, key) if style.spelled_softmax else ops.softmax(ops.matmul(query, key), keep)
    )
    parts = [weights]
    if in_two_parts:  # one int8 has a step of 1/256, which erases attention that is spread over many keys
        knee = max(1 / 16, 1.75 / weights.shape[-1])
        parts = [
            replace(ops.unary("requantize", weights), ceiling=knee),
            ops.relu(ops.affine(weights, 1, -knee)),
        ]
    # The lowest score is not minus infinity, so the weights are masked as well.
    contexts = [ops.matmul(ops.binary("masked", one, keep) if keep else one, value) for one in parts]
    return ops.binary("add", *contexts) if in_two_parts else contexts[0]


def _attention(node: Node, style: Style) -> Node:
    query, key, value, *masks = node.inputs
    heads, keep = node.option, next(iter(masks), None)
    if style.spelled_softmax and not keep and query.kind == "linear" and query.shape[1] > 1:
        query = replace(query, values=query.values * EXP_SLOPE, bias=query.bias * EXP_SLOPE)
    else:
        style = replace(style, spelled_softmax=False)
    if not style.head_by_head:
        query, key, value = (
            ops.transpose(ops.reshape(one, [*one.shape[:2], heads, one.shape[2] // heads]), order)
            for one, order in ((query, [0, 2, 1, 3]), (key, [0, 2, 1, 3]), (value, [0, 2, 3, 1]))
        )
        return ops.reshape(ops.swap(_context(query, key, value, keep, style), 1, 2), node.shape)
    contexts, own = [], None
    for head in range(heads):
        q, k, v = (
            columns(one, range(head * depth, (head + 1) * depth))
            for one in (query, key, value)
            for depth in [one.shape[2] // heads]
        )
        if keep and (not own or keep.shape[1] > 1):
            own = ops.reshape(ops.part(keep, 1, range(head, head + 1)), [keep.shape[0], *keep.shape[2:]])
        contexts.append(_context(q, k, ops.swap(v), own, style))
    return ops.concat(contexts, -1)


def _affine(node: Node) -> Node:
    (x,) = node.inputs
    if (node.values == -1).all():
        return ops.binary("sub", ops.constant(node.bias), x)
    x = x if (node.values == 1).all() else ops.binary("mul", x, ops.constant(node.values))
    return ops.binary("add", x, ops.constant(node.bias)) if node.bias.any() else x


def _relu(node: Node) -> Node:
    """Every runtime has it as part of an ADD, in both widths."""
    flat = ops.binary("add", node.inputs[0], ops.constant(0))
    added = flat.inputs[0] if flat.kind == "reshape" else flat
    return ops.reshape(replace(added, ceiling=node.ceiling), node.shape)


def lowered(graph: IntegerGraph, style: Style, floors: Mapping[Node, float]) -> IntegerGraph:
    """`floors` has the norms that would gain from two steps."""

    def lower(old: Node, new: Node) -> Node | None:
        if new.kind == "norm":
            return _norm(new, floors.get(old) if style.two_step_norms else None)
        if new.kind == "gelu":
            return _gelu(new, style.cubic_gelu)
        return _attention(new, style) if new.kind == "attention" else None

    graph = simplified(graph.rewritten(lower))
    graph = simplified(graph.rewritten(lambda old, new: _affine(new) if new.kind == "affine" else None))
    return graph.rewritten(lambda old, new: _relu(new) if new.kind == "relu" else None)
