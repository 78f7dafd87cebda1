"""Several entry points in one ONNX graph, so that the file holds their weights once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from attn_export.formats.onnx.graph import Graph, Value, declared
from attn_runtime.streams.names import ENTRY


@dataclass(frozen=True)
class Entry:
    graph: ir.Graph  # it reads `inputs`, which are not yet any graph's
    inputs: Sequence[Value]
    outputs: Sequence[Value]  # declarations


def _empty_like(value: Value) -> np.ndarray:
    """An array of its type and rank, with no rows."""
    assert value.shape is not None and value.dtype is not None
    sizes = [size if isinstance(size, int) else 0 for size in value.shape]
    return np.zeros([0, *sizes[1:]], value.dtype.numpy())


def _any_shape(values: Sequence[Value]) -> list[Value]:
    return [ir.val("", one.dtype, [None] * _empty_like(one).ndim) for one in values]


def _optional(value: Value, reader: ir.Graph) -> Value:
    """An input that may be left out, from which `reader` now gets `value`."""
    assert value.type is not None and value.shape is not None
    given = ir.Value(name=value.name, type=ir.OptionalType(value.type), shape=value.shape)
    value.replace_all_uses_with(Graph(reader).node("OptionalGetElement", given))
    return given


def _entry_number(graph: Graph, entry: Value) -> Value:
    """What the input `entry` holds, or 0."""
    given, missing, like = Graph(), Graph(), [declared("", "int64", [1])]
    given.set_outputs([given.node("OptionalGetElement", entry)], like)
    missing.set_outputs([missing.constant(np.zeros(1, np.int64))], like)
    is_given = graph.node("OptionalHasElement", entry)
    return graph.node("If", is_given, then_branch=given.graph, else_branch=missing.graph)


def merge_entries(entries: Sequence[Entry]) -> ir.Graph:
    """With several entries, an extra input picks one. Inputs are optional, and the others' outputs empty.

    An input with a default would do as well, but onnxruntime does not list those, and warns of each.
    """
    inputs = [value for entry in entries for value in entry.inputs]
    outputs = [value for entry in entries for value in entry.outputs]
    merged = entries[-1].graph
    if entries[1:]:
        inputs = [_optional(value, entry.graph) for entry in entries for value in entry.inputs]
        inputs.append(
            ir.Value(name=ENTRY, type=ir.OptionalType(ir.TensorType(ir.DataType.INT64)), shape=ir.Shape([1]))
        )
        outermost = Graph()
        chosen = _entry_number(outermost, inputs[-1])
        for entry in entries:
            graph, own = Graph(entry.graph), dict(zip(entry.outputs, entry.graph.outputs, strict=True))
            graph.set_outputs(
                [own.get(one) or graph.constant(_empty_like(one)) for one in outputs], _any_shape(outputs)
            )
        for number, entry in reversed(list(enumerate(entries[:-1]))):
            graph = Graph() if number else outermost
            is_chosen = graph.node("Equal", chosen, graph.constant([number]))
            results = graph.multiple(
                len(outputs), "If", is_chosen, then_branch=entry.graph, else_branch=merged
            )
            graph.set_outputs(results, _any_shape(outputs))
            merged = graph.graph
        for value in outputs:
            value.shape = ir.Shape([None, *(value.shape or ())[1:]])
    merged.inputs.extend(inputs)
    Graph(merged).set_outputs(list(merged.outputs), outputs)
    return merged
