"""Every call of TensorFlow's private API. tests/test_tf_private.py holds each to what is assumed here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from attn_export.model.original import Tensor
from attn_runtime.arrays import Array


def static_value(tensor: Tensor) -> Array | None:
    """A traced tensor's value, if only constants and shapes go into it."""
    value = tf.get_static_value(tensor)
    value = try_evaluate_constant(tensor) if value is None else value
    return None if value is None else np.asarray(value)


def inner_graphs(operation: Any) -> list[Any]:
    """The bodies of a loop, a condition or a function call."""
    names = [value.func.name for _, value in sorted(operation.node_def.attr.items()) if value.func.name]
    functions = (operation.graph._get_function(name) for name in names)
    return [function.graph for function in functions if function is not None]


def scratch_graph() -> AbstractContextManager[Any]:
    """A graph that is never run. Unlike a tf.function, it takes new placeholders at any time."""
    return tf.__internal__.FuncGraph("scratch").as_default()


@contextmanager
def replacing_outputs(replace: Callable[[Any], list[Tensor] | None]) -> Iterator[None]:
    """Show `replace` each operation that this thread traces. Its readers get the tensors that it returns."""

    def callback(
        kind: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        return replace(outputs[0].op) if graph is not None and outputs else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def custom_call(name: str, inputs: Sequence[Tensor], shape: Any, dtype: Any) -> Tensor:
    """An XlaCustomCall: an operation with a static shape, and its name in the attribute `target_name`."""
    return xla.custom_call(list(inputs), target_name=name, backend_config="", dtype=dtype, shape=shape)


def frozen_graph_def(concrete: Any) -> tuple[Any, list[str]]:
    """A concrete function with constants for its variables and no bar to inlining, and its outputs' names."""
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False, aggressive_inlining=True)
    graph = frozen.graph.as_graph_def(add_shapes=True)
    # Keras compiles a grouped convolution with XLA, which would leave it in a function that ONNX cannot call.
    bodies = graph.library.function
    for owner in (*graph.node, *bodies, *(node for body in bodies for node in body.node_def)):
        for name in ("_XlaMustCompile", "_noinline"):
            owner.attr.pop(name, None)
    return graph, [tensor.name for tensor in tf.nest.flatten(frozen.outputs)]


def name_override(name: str) -> dict[str, str]:
    """The attributes that give a variable another name."""
    return {"_handle_name": f"{name}:0"}
