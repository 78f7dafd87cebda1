"""Several entry points in one ONNX graph, so that the file holds their weights once."""

from collections.abc import Callable, Sequence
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
    for_one: ir.Graph | None = None  # a faster graph for when the first input has one position


def _empty_like(value: Value) -> np.ndarray:
    """An array of its type and rank, with no rows."""
    assert value.shape is not None and value.dtype is not None
    sizes = [size if isinstance(size, int) else 0 for size in value.shape]
    return np.zeros([0, *sizes[1:]], value.dtype.numpy())


def _any_shape(values: Sequence[Value]) -> list[Value]:
    return [ir.val("", one.dtype, [None] * _empty_like(one).ndim) for one in values]


def _optional(value: Value, readers: Sequence[ir.Graph]) -> Value:
    """An input that may be left out, from which each reader now gets `value`."""
    assert value.type is not None and value.shape is not None
    given = ir.Value(name=value.name, type=ir.OptionalType(value.type), shape=value.shape)
    for reader in readers:
        nodes, element = set(reader.all_nodes()), Graph(reader).node("OptionalGetElement", given)
        for node, index in value.uses():
            if node in nodes:
                node.replace_input_with(index, element)
    return given


def _number_if(graph: Graph, condition: Value, make: Callable[[Graph], Value]) -> Value:
    """What `make` gives if the condition holds, and otherwise 0."""
    given, missing, like = Graph(), Graph(), [declared("", "int64", [1])]
    given.set_outputs([make(given)], like)
    missing.set_outputs([missing.constant(np.zeros(1, np.int64))], like)
    return graph.node("If", condition, then_branch=given.graph, else_branch=missing.graph)


def _run_if(
    graph: Graph, condition: Value, body: ir.Graph, outputs: Sequence[Value], otherwise: Sequence[Value] = ()
) -> Sequence[Value]:
    """The body's results if the condition holds, and else those given, or empty ones."""
    other = Graph()
    other.set_outputs(otherwise or [other.constant(_empty_like(one)) for one in outputs], _any_shape(outputs))
    Graph(body).set_outputs(list(body.outputs), _any_shape(outputs))
    return graph.multiple(len(outputs), "If", condition, then_branch=body, else_branch=other.graph)


def _results(graph: Graph, entry: Entry, is_chosen: Value, first_input: Value) -> Sequence[Value]:
    if entry.for_one is None:
        return _run_if(graph, is_chosen, entry.graph, entry.outputs)

    def length(inner: Graph) -> Value:
        return inner.node("Shape", inner.node("OptionalGetElement", first_input), start=1, end=2)

    positions, one = _number_if(graph, is_chosen, length), graph.constant([1])
    several = _run_if(graph, graph.node("Greater", positions, one), entry.graph, entry.outputs)
    return _run_if(graph, graph.node("Equal", positions, one), entry.for_one, entry.outputs, several)


def merge_entries(entries: Sequence[Entry]) -> ir.Graph:
    """With several entries, an extra input picks one. Inputs are optional, and the others' outputs empty.

    An input with a default would do as well, but onnxruntime does not list those, and warns of each. The If
    nodes stand side by side, as it packs no weights for one that is inside another.
    """
    outputs = [value for entry in entries for value in entry.outputs]
    if len(entries) == 1:
        graph, inputs, results = Graph(entries[0].graph), [*entries[0].inputs], [*entries[0].graph.outputs]
    else:
        graph, inputs, results = Graph(), [], []
        selector = ir.Value(
            name=ENTRY, type=ir.OptionalType(ir.TensorType(ir.DataType.INT64)), shape=ir.Shape([1])
        )
        is_given = graph.node("OptionalHasElement", selector)
        chosen = _number_if(graph, is_given, lambda inner: inner.node("OptionalGetElement", selector))
        for number, entry in enumerate(entries):
            readers = [one for one in (entry.graph, entry.for_one) if one is not None]
            own = [_optional(value, readers) for value in entry.inputs]
            results += _results(graph, entry, graph.node("Equal", chosen, graph.constant([number])), own[0])
            inputs += own
        inputs.append(selector)
        for value in outputs:
            value.shape = ir.Shape([None, *(value.shape or ())[1:]])
    graph.graph.inputs.extend(inputs)
    graph.set_outputs(results, outputs)
    return graph.graph
