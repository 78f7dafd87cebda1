"""If only norms read a residual path, its writers can leave out the mean, which spares the norms that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import IntegerGraph, Node
from attn_export.integer.simplify import keeps_channels


def _carried(node: Node) -> tuple[Node, ...]:
    """The inputs whose channels it hands on, all in the same way."""
    if node.ceiling is not None or not node.inputs:
        return ()
    if node.kind in ("add", "sub", "concat"):
        inputs = node.inputs
    elif node.kind == "affine":
        inputs = node.inputs if node.values.shape[-1:] in ((), (1,)) else ()
    else:
        is_masked = node.kind == "masked" and node.inputs[1].shape[-1] == 1
        inputs = node.inputs[:1] if is_masked or keeps_channels(node) else ()
    return inputs if all(one.shape[-1] == node.shape[-1] for one in inputs) else ()


def _is_writer(node: Node) -> bool:
    is_table = node.kind == "gather" and node.values.ndim == 2
    return is_table or (node.kind in ("linear", "conv", "constant") and node.ceiling is None)


def _centrable(graph: IntegerGraph) -> Iterator[Node]:
    """The nodes of each such path."""
    seen: set[Node] = set()
    for start in (node.inputs[0] for node in graph.nodes if node.kind == "norm"):
        path, is_closed = [] if start in seen else [start], True
        for node in path:
            seen.add(node)
            onward = [one for one in graph.readers[node] if one and node in _carried(one)]
            others = (one for one in graph.readers[node] if one not in onward)
            is_closed &= all(one and one.kind == "norm" and one.option[1] for one in others)
            path += [one for one in dict.fromkeys([*_carried(node), *onward]) if one not in path]
        if is_closed and all(_carried(one) or _is_writer(one) for one in path):
            yield from path


def _without_mean(values: Any) -> Any:
    return None if values is None else values - np.atleast_1d(values).mean(-1, keepdims=True)


def centred(graph: IntegerGraph) -> IntegerGraph:
    paths = set(_centrable(graph))

    def change(old: Node, new: Node) -> Node:
        if old.kind == "norm" and old.inputs[0] in paths:
            return replace(new, option=(new.option[0], False))
        if old in paths and old.kind == "affine":
            return ops.affine(new.inputs[0], new.values, _without_mean(new.bias))
        if old in paths and _is_writer(old):
            return replace(new, values=_without_mean(new.values), bias=_without_mean(new.bias))
        return new

    return graph.rewritten(change)
