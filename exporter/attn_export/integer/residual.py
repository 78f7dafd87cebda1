"""Change the basis of a residual path, through the weights that write to it and read from it.

If only norms read it, its writers can leave out the mean, and the norms need not subtract it. Then a rotation
passes through those norms too, and spreads loud channels over all, which suits one grid for a whole tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import IntegerGraph, Node
from attn_export.integer.simplify import keeps_channels
from attn_export.quantize.matrices import rotation
from attn_runtime.arrays import Array


def _carried(node: Node, through_norms: bool) -> tuple[Node, ...]:
    """The inputs whose channels it hands on, whatever their basis."""
    if node.ceiling is not None:
        return ()
    if node.kind in ("add", "sub", "concat"):
        return node.inputs if all(one.shape[-1] == node.shape[-1] for one in node.inputs) else ()
    carries = {
        "affine": lambda: node.values.shape[-1:] in ((), (1,)),
        "masked": lambda: node.inputs[1].shape[-1] == 1,
        "norm": lambda: through_norms and not node.option[1],
    }.get(node.kind, lambda: keeps_channels(node))
    return node.inputs[:1] if carries() and node.inputs[0].shape[-1] == node.shape[-1] else ()


def _is_writer(node: Node) -> bool:
    is_table = node.kind == "gather" and node.values.ndim == 2
    return is_table or (node.kind in ("linear", "conv", "constant") and node.ceiling is None)


def _paths(
    graph: IntegerGraph, through_norms: bool, reads: Callable[[Node], bool]
) -> Iterator[tuple[set[Node], set[Node]]]:
    """The nodes of each path into a norm whose writers and readers can all change; and those readers."""
    seen: set[Node] = set()
    for start in (node.inputs[0] for node in graph.nodes if node.kind == "norm"):
        path, readers = [] if start in seen else [start], set()
        for node in path:
            seen.add(node)
            onward = [one for one in graph.readers[node] if one and node in _carried(one, through_norms)]
            readers |= set(graph.readers[node]) - set(onward)
            path += [
                one for one in dict.fromkeys([*_carried(node, through_norms), *onward]) if one not in path
            ]
        if path and all(_carried(one, through_norms) or _is_writer(one) for one in path):
            if all(one and reads(one) for one in readers):
                yield set(path), set(filter(None, readers))


def _written(node: Node, matrix: Array) -> Node:
    def turned(values: Any) -> Any:
        return (
            None
            if values is None
            else np.broadcast_to(values, (*np.shape(values)[:-1], len(matrix))) @ matrix
        )

    if node.kind == "affine":
        return ops.affine(node.inputs[0], node.values, turned(node.bias))
    return replace(node, values=turned(node.values), bias=turned(node.bias)) if _is_writer(node) else node


def centred(graph: IntegerGraph) -> IntegerGraph:
    paths = list(_paths(graph, False, lambda one: one.kind == "norm" and one.option[1]))

    def change(old: Node, new: Node) -> Node:
        for path, norms in paths:
            new = replace(new, option=(new.option[0], False)) if old in norms else new
            new = _written(new, np.eye(old.shape[-1]) - 1 / old.shape[-1]) if old in path else new
        return new

    return graph.rewritten(change)


def rotated(graph: IntegerGraph) -> IntegerGraph:
    paths = list(_paths(graph, True, lambda one: one.kind in ("linear", "conv")))

    def matrix(size: int) -> Array:
        # With random signs first, no channel is left with the sum of all, which is 0 after centring.
        return np.random.default_rng(0).choice([-1, 1], (size, 1)) * rotation(size)

    def change(old: Node, new: Node) -> Node:
        for path, readers in paths:
            if old in readers:
                taps = new.values.reshape(-1, size := old.inputs[0].shape[-1], new.shape[-1])
                new = replace(new, values=(matrix(size).T @ taps).reshape(new.values.shape))
            new = _written(new, matrix(old.shape[-1])) if old in path else new
        return new

    return graph.rewritten(change)
