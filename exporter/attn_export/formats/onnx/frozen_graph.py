"""What tf2onnx is handed: a graph in which everything but the inputs is a constant, and two rules."""

from typing import Any

from onnx import TensorProto
from tf2onnx.onnx_opset.controlflow import Select
from tf2onnx.onnx_opset.tensor import Reshape

from attn_export.model.tf_private import frozen_graph_def


def _select(graph: Any, node: Any, name: str, arguments: list[Any]) -> None:
    """Keep `where` a choice. tf2onnx makes a weighted sum of it, which NaN on the other side spoils."""
    if graph.get_dtype(node.output[0]) == TensorProto.FLOAT:
        node.set_attr("handles_nan", True)
    Select.version_9(graph, node)


def _reshape(graph: Any, node: Any, name: str, arguments: list[Any]) -> None:
    """In a computed shape, 0 is an empty axis. By default ONNX would copy the input's size there."""
    node.set_attr("allowzero", 1)
    Reshape.version_5(graph, node)


def frozen(function: Any) -> dict[str, Any]:
    """Arguments for `from_graph_def`.

    tf2onnx's own `from_function` takes a captured tensor, such as a Normalization layer's mean, for an input.
    """
    concrete = function.get_concrete_function()
    graph, results = frozen_graph_def(concrete)
    inputs = {f"{spec.name}:0": spec.name for spec in function.input_signature}
    outputs = dict(zip(results, sorted(concrete.structured_outputs), strict=True))
    return {
        "graph_def": graph,
        "input_names": list(inputs),
        "output_names": list(outputs),
        "custom_op_handlers": {"Select": (_select, []), "SelectV2": (_select, []), "Reshape": (_reshape, [])},
        "tensors_to_rename": inputs | outputs,
    }
