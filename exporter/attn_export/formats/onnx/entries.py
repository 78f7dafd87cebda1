"""Several entry points in one ONNX graph, so that the file holds their weights once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from attn_export.formats.onnx.graph import Graph, Value
from attn_runtime.streams.names import ENTRY


@dataclass(frozen=True)
class Entry:
    graph: ir.Graph  # it reads `inputs`, which are not yet any graph's
    inputs: Sequence[Value]
    outputs: Sequence[Value]  # declarations


def _nothing(value: Value) -> np.ndarray:
    """An array of its type and rank, with no rows."""
    assert value.shape is not None and value.dtype is not None
    sizes = [size if isinstance(size, int) else 0 for size in value.shape]
    return np.zeros([0, *sizes[1:]], value.dtype.numpy())


def _any_shape(values: Sequence[Value]) -> list[Value]:
    return [ir.val("", one.dtype, [None] * _nothing(one).ndim) for one in values]


def joined(entries: Sequence[Entry]) -> ir.Graph:
    """With several, one more input picks. Every input has a default, and the others' outputs are empty."""
    inputs = [value for entry in entries for value in entry.inputs]
    outputs = [value for entry in entries for value in entry.outputs]
    whole = entries[-1].graph
    if entries[1:]:
        chosen = ir.val(
            ENTRY, ir.DataType.INT64, [1], const_value=ir.tensor(np.zeros(1, np.int64), name=ENTRY)
        )
        for entry in entries:
            graph, own = Graph(entry.graph), dict(zip(entry.outputs, entry.graph.outputs, strict=True))
            graph.set_outputs(
                [own.get(one) or graph.constant(_nothing(one)) for one in outputs], _any_shape(outputs)
            )
        for number, entry in reversed(list(enumerate(entries[:-1]))):
            graph = Graph()
            is_chosen = graph.node("Equal", chosen, graph.constant([number]))
            results = graph.multiple(
                len(outputs), "If", is_chosen, then_branch=entry.graph, else_branch=whole
            )
            graph.set_outputs(results, _any_shape(outputs))
            whole = graph.graph
        for value in (*inputs, *outputs):
            value.shape = ir.Shape([None, *(value.shape or ())[1:]])
        for value in inputs:
            value.const_value = ir.tensor(_nothing(value), name=value.name)
        inputs.append(chosen)
    whole.inputs.extend(inputs)
    Graph(whole).set_outputs(list(whole.outputs), outputs)
    return whole
