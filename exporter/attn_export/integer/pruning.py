"""Compute only the tokens that the outputs read, such as the class token in the last block."""

from dataclasses import replace

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import IntegerGraph, Node
from attn_export.integer.simplify import PER_VALUE

_PER_TOKEN = (*PER_VALUE, "add", "sub", "mul", "masked", "affine", "linear", "norm")


def _token_axes(node: Node) -> dict[int, int]:
    """The inputs that a [batch, tokens, channels] node reads token by token, with the axis of those."""
    if node.kind == "attention":
        return {0: 1, 3: 2}
    return (
        dict.fromkeys(range(len(node.inputs)), 1) if node.kind in _PER_TOKEN and len(node.shape) == 3 else {}
    )


def pruned(graph: IntegerGraph) -> IntegerGraph:
    wanted: dict[Node, range | None] = {}  # the tokens that all its readers want; None for all tokens

    def want(node: Node, tokens: range | None) -> None:
        wanted[node] = tokens if wanted.get(node, tokens) == tokens and _token_axes(node) else None

    for node in graph.outputs.values():
        want(node, None)
    for node in reversed(graph.nodes):
        for index, source in enumerate(node.inputs):
            tokens = wanted[node] if _token_axes(node).get(index) == 1 else None
            if node.kind == "slice" and len(node.shape) == 3:
                tokens = node.option[1]
            want(source, tokens if tokens and source.shape[1] > len(tokens) else None)

    def cut(old: Node, new: Node) -> Node:
        if old.kind == "slice" and wanted[old.inputs[0]]:
            return ops.sliced(new.inputs[0], [old.option[0], range(old.shape[1]), old.option[2]])
        if not (tokens := wanted.get(old)):
            return new
        inputs = list(new.inputs)
        for index, axis in _token_axes(old).items():
            if index < len(inputs) and not wanted[old.inputs[index]] and inputs[index].shape[axis] > 1:
                inputs[index] = ops.part(inputs[index], axis, tokens)
        if old.kind == "affine":
            parts = (np.broadcast_to(one, old.shape)[:, tokens] for one in (old.values, old.bias))
            return ops.affine(inputs[0], *parts)
        return replace(new, inputs=tuple(inputs), shape=(old.shape[0], len(tokens), old.shape[2]))

    return graph.rewritten(cut)
