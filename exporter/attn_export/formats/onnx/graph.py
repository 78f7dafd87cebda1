"""Add nodes and initializers to an ONNX graph, and tidy it into a repeatable file."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from attn_export.formats.model_file import WEIGHTS_SUFFIX
from attn_export.formats.topological_sort import depth_first
from attn_export.quantize.plan import Stored
from attn_export.quantize.rounding import can_saturate

IR_VERSION, OPSET, MICROSOFT = 8, 17, "com.microsoft"  # what onnxruntime 1.16 and later load
type Value = ir.Value
_NUMBERS = count()


class Graph:
    """Nodes may be added in any order, and equal ones twice: `simplified` sees to both."""

    def __init__(self, graph: ir.Graph | None = None, inputs: Sequence[Value] = ()) -> None:
        self.graph = ir.Graph(inputs, [], nodes=[]) if graph is None else graph

    def constant(self, values: Any, site: str | None = None) -> Value:
        name = f"{site}{WEIGHTS_SUFFIX}" if site else "constant"
        value = ir.val(f"{name}:{next(_NUMBERS)}", const_value=ir.tensor(np.asarray(values)))
        self.graph.register_initializer(value)
        return value

    def multiple(self, outputs: int, kind: str, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
        domain, _, name = kind.rpartition(".")
        return ir.node(name, inputs, attributes, domain=domain, num_outputs=outputs, graph=self.graph).outputs

    def node(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.multiple(1, kind, *inputs, **attributes)[0]

    def reshape(self, tensor: Value, shape: Sequence[int | None]) -> Value:
        sizes = [-1 if size is None else size for size in shape]
        return self.node("Reshape", tensor, self.constant(np.array(sizes, np.int64)))

    def set_outputs(self, values: Sequence[Value], like: Sequence[Value]) -> None:
        """Each output is a value of its own, with the name, type and shape of its model in `like`."""
        copies = [self.node("Identity", value) for value in values]
        for copy, model in zip(copies, like, strict=True):
            copy.name, copy.type, copy.shape = model.name, model.type, model.shape
        self.graph.outputs.clear()
        self.graph.outputs.extend(copies)


def int8_weights(graph: Graph, weights: Stored) -> list[Value]:
    """Values, scales and zero points. Weights that could saturate as int8 are written as uint8."""
    values, zeros = weights.values, np.zeros(weights.values.shape[1], np.int8)
    if can_saturate(values):
        values, zeros = (array.view(np.uint8) ^ 128 for array in (values, zeros))
    return [graph.constant(values, weights.site), graph.constant(weights.scales), graph.constant(zeros)]


def declared(name: str, dtype: str, shape: Sequence[int | str | None]) -> Value:
    return ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)), shape)


def _bodies(node: ir.Node) -> list[ir.Graph]:
    return [one.as_graph() for one in node.attributes.values() if one.type == ir.AttributeType.GRAPH]


def _order(graph: ir.Graph) -> None:
    """Put what the outputs need in an order that depends on the wiring alone, and drop the rest."""

    def reads(node: ir.Node) -> list[Value]:
        inner = (one for body in _bodies(node) for one in body.all_nodes())
        return [value for one in (node, *inner) for value in one.inputs if value is not None]

    for body in (body for node in graph for body in _bodies(node)):
        _order(body)
    needed = depth_first(list(graph), list(graph.outputs), reads, lambda node: node.outputs)
    graph.remove(set(graph) - set(needed), safe=True)
    graph.extend(needed)


def simplified(graph: ir.Graph) -> ir.Model:
    """A model in which each constant and each computation stands once."""
    graph.opset_imports.clear()
    graph.opset_imports.update({"": OPSET, MICROSOFT: 1})
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="attn-export")
    _order(graph)
    ir.passes.Sequential(
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.RemoveUnusedNodesPass(),
        passes.DeduplicateHashedInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)
    return model


def serialize(graph: ir.Graph, metadata: dict[str, str] | None = None) -> bytes:
    """Names come from the nodes' order, since the converter's differ from run to run."""
    model = simplified(graph)
    model.metadata_props.update(metadata or {})
    nodes = list(graph.all_nodes())
    constants = list(
        dict.fromkeys(one for node in nodes for one in node.inputs if one and one.is_initializer())
    )
    graph.initializers.clear()
    for number, value in enumerate(constants):
        site, suffix, _ = (value.name or "").rpartition(WEIGHTS_SUFFIX)
        value.name = f"{site}{suffix}:{number}"
        graph.register_initializer(value)
    for inner in model.graphs():
        inner.name, inner.doc_string = "main" if inner is graph else "body", None
    inner_inputs = (value for inner in graph.subgraphs() for value in inner.inputs)
    made = (value for node in nodes for value in node.outputs if value not in graph.outputs)
    for number, value in enumerate((*made, *inner_inputs)):
        value.name = f"%{number}"
    for number, node in enumerate(nodes):
        node.name = f"{node.op_type}_{number}"  # onnxruntime 1.18 to 1.21 name fused nodes after these
    return bytes(ir.to_proto(model).SerializeToString(deterministic=True))
