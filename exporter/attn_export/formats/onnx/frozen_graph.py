"""What tf2onnx is handed: a graph in which everything but the inputs is a constant, and two rules."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from onnx import TensorProto
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf2onnx.onnx_opset.controlflow import Select
from tf2onnx.onnx_opset.tensor import Reshape

_AGAINST_INLINING = ("_XlaMustCompile", "_noinline")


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
    constant = convert_variables_to_constants_v2(concrete, lower_control_flow=False, aggressive_inlining=True)
    graph = constant.graph.as_graph_def(add_shapes=True)
    # Keras compiles a grouped convolution with XLA, which would leave it in a function that ONNX cannot call.
    bodies = graph.library.function
    for owner in (*graph.node, *bodies, *(node for body in bodies for node in body.node_def)):
        for name in _AGAINST_INLINING:
            owner.attr.pop(name, None)
    inputs = {f"{spec.name}:0": spec.name for spec in function.input_signature}
    names = sorted(concrete.structured_outputs)
    outputs = {one.name: name for one, name in zip(tf.nest.flatten(constant.outputs), names, strict=True)}
    return {
        "graph_def": graph,
        "input_names": list(inputs),
        "output_names": list(outputs),
        "custom_op_handlers": {"Select": (_select, []), "SelectV2": (_select, []), "Reshape": (_reshape, [])},
        "tensors_to_rename": inputs | outputs,
    }
