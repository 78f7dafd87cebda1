"""Trace a forward pass at one static shape."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from attn_export.original import Forward, Tensor, Tensors, keras_message
from attn_runtime.errors import AttnError
from attn_runtime.manifest import Signature


def input_key(index: int) -> str:
    return f"input_{index}"


def output_key(index: int) -> str:
    return f"output_{index}"


def input_specs(signature: Signature, length: int) -> list[Any]:
    return [
        tf.TensorSpec(spec.sized(signature.batch, length), spec.dtype, input_key(index))
        for index, spec in enumerate(signature.inputs)
    ]


def trace(forward: Forward, signature: Signature, length: int, name: str = "graph") -> Any:
    """A traced tf.function. Its tensors are numbered, because converters mangle users' names."""

    def function(*tensors: Tensor) -> Tensors:
        outputs = forward({spec.name: tensor for spec, tensor in zip(signature.inputs, tensors, strict=True)})
        return {output_key(index): outputs[spec.name] for index, spec in enumerate(signature.outputs)}

    function.__name__ = name
    traced = tf.function(function, input_signature=input_specs(signature, length), autograph=False)
    try:
        traced.get_concrete_function()
    except AttnError:
        raise
    except Exception as error:  # users' layers may raise anything
        raise AttnError(
            f"the model cannot run as a static graph at batch {signature.batch}"
            f"{f' and length {length}' if length else ''}: {keras_message(error)}"
        ) from error
    return traced
