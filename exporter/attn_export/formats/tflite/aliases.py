"""Keep the interpreter's own kernels from writing a result over a tensor that is still needed.

A reshape shares its input's memory, and arithmetic may reuse that of an input which nothing else reads. The
interpreter misses that the memory has other readers under another shape. Without XNNPACK, as on a 32-bit Pi,
the file then returns noise.
"""

import copy
import math
from collections import Counter

from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.tflite.graph import Graph

_KINDS = schema.BuiltinOperator
_ALIASING = (_KINDS.EXPAND_DIMS, _KINDS.RESHAPE, _KINDS.SQUEEZE)
_IN_PLACE = (_KINDS.ADD, _KINDS.DIV, _KINDS.MUL, _KINDS.SOFTMAX, _KINDS.SUB)


def copy_shared_inputs(graph: Graph) -> None:
    """The operators must be in their final order."""
    subgraph, operators = graph.subgraph, graph.subgraph.operators
    kinds = [graph.model.operatorCodes[one.opcodeIndex].builtinCode for one in operators]
    inputs = [[] if one.inputs is None else list(map(int, one.inputs)) for one in operators]
    owners: dict[int, int] = {}  # a reshaped tensor -> the one whose memory it has
    last_read: dict[int, float] = {}  # by owner
    for at, (operator, kind, own) in enumerate(zip(operators, kinds, inputs, strict=True)):
        last_read |= {owners.get(tensor, tensor): at for tensor in own}
        if kind in _ALIASING:
            owners[int(operator.outputs[0])] = owners.get(own[0], own[0])
    last_read |= {owners.get(tensor, tensor): math.inf for tensor in map(int, subgraph.outputs)}
    readers = Counter(tensor for own in (*inputs, map(int, subgraph.outputs)) for tensor in own)

    subgraph.operators = []
    for at, (operator, kind, own) in enumerate(zip(operators, kinds, inputs, strict=True)):
        for place, tensor in enumerate(own if kind in _IN_PLACE else ()):
            is_needed = tensor in owners and readers[tensor] == 1 and last_read[owners[tensor]] > at
            if is_needed and math.prod(graph.shape(tensor)) == math.prod(graph.shape(operator.outputs[0])):
                subgraph.tensors.append(copy.copy(subgraph.tensors[tensor]))
                own[place] = graph.operator("MAXIMUM", 1, [tensor, tensor], len(subgraph.tensors) - 1)
                operator.inputs = own
        subgraph.operators.append(operator)
