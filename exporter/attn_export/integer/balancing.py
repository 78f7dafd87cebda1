"""Change each head's basis, so that its int8 tensors have fine steps where the model's outputs need them.

V may be multiplied by any invertible matrix if the context then takes its inverse, and likewise Q against K.
The products on both sides absorb the matrices.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from attn_export.integer import operations as ops
from attn_export.integer.graph import IntegerGraph, Node
from attn_export.integer.sensitivity import Objective, gradients_of
from attn_export.integer.simplify import simplified
from attn_export.quantize.matrices import balancing, damped
from attn_runtime.arrays import Array, Arrays

DRIFT = 0.05  # later inputs may move in any direction by this share of the mean variance


def _by_head(tensor: Any, heads: int) -> Array:
    """[..., heads * depth] -> [heads, tokens, depth]"""
    return np.reshape(tensor, (-1, heads, tensor.shape[-1] // heads)).transpose(1, 0, 2)


def _mixed(*moments: Array) -> list[Array]:
    """For each head, the sum of these second moments, with each counting the same."""
    traces = (np.trace(one, axis1=1, axis2=2)[:, None, None] + 1e-30 for one in moments)
    total = np.sum([one / trace for one, trace in zip(moments, traces, strict=True)], 0)
    return [damped(one, DRIFT) for one in total]


def balanced(
    graph: IntegerGraph, feeds: Iterable[Arrays], objective: Objective, by_head: bool
) -> IntegerGraph:
    """If attention will go `by_head`, only the heads' contexts share a grid."""
    attentions = [node for node in graph.nodes if node.kind == "attention"]
    signal: dict[Node, Any] = defaultdict(float)
    effect: dict[Node, Any] = defaultdict(float)
    contexts: dict[Node, list[Array]] = defaultdict(list)
    for feed in feeds if attentions else ():
        values, gradients = gradients_of(graph, feed, objective)
        for attention in attentions:
            contexts[attention] += [np.asarray(values[attention])] if by_head else []
            for node in (*attention.inputs[:3], attention):
                for moments, tensor in ((signal, values[node]), (effect, gradients.get(node, values[node]))):
                    split = _by_head(tensor, attention.option)
                    moments[node] += (split.transpose(0, 2, 1) @ split).astype(np.float64) / split.shape[1]

    def is_free(node: Node) -> bool:
        return node.kind == "linear" and node.ceiling is None and len(graph.readers[node]) == 1

    def sized(bases: list[Array], node: Node) -> Array:
        """With all heads of `node` as loud as each other, as they share a grid."""
        powers = [np.trace(one.T @ own @ one) or 1.0 for one, own in zip(bases, signal[node], strict=True)]
        return block_diag(
            *(one * (len(one) / power) ** 0.5 for one, power in zip(bases, powers, strict=True))
        )

    def change(old: Node, new: Node) -> Node:
        if old.kind != "attention":
            return new
        (q, k, v), (query, key, value, *masks) = old.inputs[:3], new.inputs
        if is_free(q) and is_free(k):
            bases = list(
                map(balancing, _mixed(signal[q], effect[k]), _mixed(signal[k], effect[q]), strict=True)
            )
            for_query = sized(bases, q)
            for_key = sized([np.linalg.inv(one).T for one in bases], k)
            for_query *= np.sqrt(np.diag(np.linalg.inv(for_query.T @ for_key)))
            query, key = ops.linear(query, for_query), ops.linear(key, np.linalg.inv(for_query).T)
        if not (is_free(v) and all(one and one.kind == "linear" for one in graph.readers[old])):
            return new.reading(query, key, value, *masks)
        basis = sized(
            list(map(balancing, _mixed(signal[v], signal[old]), _mixed(effect[v], effect[old]), strict=True)),
            v,
        )
        if by_head:
            peaks = np.quantile(
                np.abs(_by_head(np.concatenate(contexts[old]) @ basis, old.option)), 0.9999, (1, 2)
            )
            basis /= np.where(peaks > 0, peaks, 1).repeat(len(basis) // old.option)
        return ops.linear(new.reading(query, key, ops.linear(value, basis), *masks), np.linalg.inv(basis))

    return simplified(graph.rewritten(change))
