"""Keep broadcasting to four axes. Beyond that, tflite-runtime 2.14's own kernels abort the process.

XNNPACK has no such limit, but it is left out of a graph that has a loop.
"""

import math
from itertools import groupby
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.tflite.graph import Graph

MAX_AXES = 4
_NAMES = """ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR
    MAXIMUM MINIMUM MUL NOT_EQUAL POW PRELU SELECT_V2 SQUARED_DIFFERENCE SUB"""
_BROADCASTING = {getattr(schema.BuiltinOperator, name) for name in _NAMES.split()}


def narrow_broadcasts(graph: Graph) -> None:
    subgraph = graph.subgraph
    operators, subgraph.operators = subgraph.operators or [], []
    for operator in operators:
        if _is_too_wide(graph, operator):
            _rewrite(graph, operator)
        else:
            subgraph.operators.append(operator)


def _is_too_wide(graph: Graph, operator: Any) -> bool:
    if graph.model.operatorCodes[operator.opcodeIndex].builtinCode not in _BROADCASTING:
        return False
    tensors = [graph.subgraph.tensors[index] for index in (*operator.inputs, *operator.outputs)]
    shapes = {_sizes(one.shape) for one in tensors}
    is_static = all(-1 not in _sizes(one.shapeSignature) for one in tensors)
    return is_static and len(shapes) > 1 and max(map(len, shapes)) > MAX_AXES


def _sizes(shape: Any) -> tuple[int, ...]:
    return () if shape is None else tuple(map(int, shape))


def _tensor_like(graph: Graph, model: int, shape: list[int]) -> int:
    index = graph.tensor(shape)
    graph.subgraph.tensors[index].type = graph.subgraph.tensors[model].type
    return index


def _shaped(graph: Graph, kind: str, source: int, shape: list[int], result: int | None = None) -> int:
    result = _tensor_like(graph, source, shape) if result is None else result
    version = 2 if kind == "BROADCAST_TO" else 1  # there is no first version of it
    return graph.operator(kind, version, [source, graph.constant(np.array(shape, np.int32))], result)


def _rewrite(graph: Graph, operator: Any) -> None:
    """Join neighbouring axes that every input treats alike. If too many remain, copy the inputs out."""
    result = int(operator.outputs[0])
    output_shape, inputs = graph.shape(result), list(map(int, operator.inputs))
    shapes = [
        ((1,) * len(output_shape) + _sizes(graph.subgraph.tensors[one].shape))[-len(output_shape) :]
        for one in inputs
    ]
    axes = [axis for axis, size in enumerate(output_shape) if size != 1]
    runs = [list(run) for _, run in groupby(axes, lambda axis: [shape[axis] == 1 for shape in shapes])]
    if len(runs) > MAX_AXES:
        inputs = [_shaped(graph, "BROADCAST_TO", one, output_shape) for one in inputs]
        shapes, runs = [tuple(output_shape)] * len(inputs), [axes]

    def joined(shape: Any) -> list[int]:
        return [math.prod(shape[axis] for axis in run) for run in runs] or [1]

    operator.inputs = [
        _shaped(graph, "RESHAPE", *pair) for pair in zip(inputs, map(joined, shapes), strict=True)
    ]
    operator.outputs = [_tensor_like(graph, result, joined(output_shape))]
    graph.subgraph.operators.append(operator)
    _shaped(graph, "RESHAPE", operator.outputs[0], output_shape, result)
