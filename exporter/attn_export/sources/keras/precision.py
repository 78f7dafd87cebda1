"""Run a mixed-precision model in float32, which is what its weights were kept in."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from attn_export.model import keras_private
from attn_export.model.original import Forward, Tensor, Tensors
from attn_export.model.patches import in_this_thread, overridden, walk

HALVES = ("float16", "bfloat16")


class _Float32Policy(keras.DTypePolicy):
    """Other threads may be running the same layer, and go on as they were."""

    def __init__(self, layer: Any) -> None:
        narrow = layer.compute_dtype
        super().__init__(narrow if layer.variable_dtype == narrow else f"mixed_{narrow}")
        self._widened = in_this_thread(
            lambda dtype: "float32" if dtype in HALVES else dtype, lambda dtype: dtype
        )

    @property
    def compute_dtype(self) -> str:
        return str(self._widened(super().compute_dtype))

    def convert_input(self, x: Any, autocast: bool, dtype: str) -> Any:
        return super().convert_input(x, autocast, self._widened(dtype))


def to_float32(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32)


def _float32_inputs(convert: Callable[[list[Tensor]], list[Tensor]], given: list[Tensor]) -> list[Tensor]:
    pairs = zip(given, convert(given), strict=True)
    return [to_float32(x) if y is not None and y.dtype.name in HALVES else y for x, y in pairs]


def _changes(layers: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    for layer in layers:
        if {layer.compute_dtype, layer.input_dtype} & set(HALVES) and not layer.quantization_mode:
            yield layer, keras_private.policy_override(_Float32Policy(layer))
        # A functional graph remembers the types of the tensors that it was built on.
        if (graph := keras_private.graph_of(layer)) is None:
            continue
        if any(tensor.dtype in HALVES for tensor in graph.inputs):
            name, convert = keras_private.input_conversion(graph)
            yield graph, {name: in_this_thread(partial(_float32_inputs, convert), convert)}
        for operation in graph.operations:
            is_cast = type(operation).__name__ == "Cast" and not isinstance(operation, keras.layers.Layer)
            if is_cast and operation.dtype in HALVES:
                yield operation, {"call": in_this_thread(to_float32, operation.call)}


def is_half_precision(model: Any) -> bool:
    return any(layer.compute_dtype in HALVES for layer in walk(model).values())


def in_float32(model: Any, forward: Forward) -> Forward:
    layers = list(walk(model).values())

    def widened(inputs: Tensors) -> Tensors:
        with overridden(_changes(layers)):
            outputs = forward(inputs)
        return {name: to_float32(y) if y.dtype.name in HALVES else y for name, y in outputs.items()}

    return widened
