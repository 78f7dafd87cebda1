"""Trace a forward pass at one static shape. Tracing computes nothing, so it changes no variable."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from attn_export.model.attention_layers import is_attention
from attn_export.model.original import Forward, Tensor, Tensors, keras_message
from attn_export.model.patches import replaced, walk
from attn_export.model.tf_private import inner_graphs
from attn_runtime.bundle.signature import Lengths, Signature
from attn_runtime.errors import AttnError

_VALUE_PRESERVING = {"Cast", "ExpandDims", "Identity", "Reshape", "Squeeze"}


class LayerError(AttnError):
    """It already says which layer is at fault."""


def input_key(index: int) -> str:
    return f"input_{index}"


def output_key(index: int) -> str:
    return f"output_{index}"


def _refuse_building(path: str, /, *shapes: Any, **named: Any) -> None:
    raise AttnError(
        f"layer {path!r} has no weights yet. Call the model once, and train it or load its weights"
    )


def _traced(body: Callable[[Tensors], Any], signature: Signature, lengths: Lengths, name: str) -> Any:
    def function(*tensors: Tensor) -> Any:
        return body({spec.name: tensor for spec, tensor in zip(signature.inputs, tensors, strict=True)})

    function.__name__ = name
    specs = [
        tf.TensorSpec(signature.shape(spec, signature.batch, lengths), spec.dtype, input_key(index))
        for index, spec in enumerate(signature.inputs)
    ]
    traced = tf.function(function, input_signature=specs, autograph=False)
    try:
        traced.get_concrete_function()
    except Exception as error:  # users' layers may raise anything
        if isinstance(error, AttnError) and "Exception encountered" not in str(error):
            raise  # ours, unless Keras has wrapped it to name a layer
        where = "".join(f" and length {length}" for length in lengths)
        advice = " If it takes other lengths only, name them with --seq-len." if lengths else ""
        raise LayerError(
            f"the model cannot run as a static graph at batch {signature.batch}{where}: "
            f"{keras_message(error).rstrip('.')}.{advice}"
        ) from error
    return traced


def trace(forward: Forward, signature: Signature, lengths: Lengths, name: str = "graph") -> Any:
    """A traced tf.function. Its tensors are numbered, because converters mangle users' names."""

    def numbered(inputs: Tensors) -> Tensors:
        outputs = forward(inputs)
        return {output_key(index): outputs[spec.name] for index, spec in enumerate(signature.outputs)}

    return _traced(numbered, signature, lengths, name)


def origin(tensor: Tensor) -> Any:
    """The operation that made a tensor's values, before any change of type or shape."""
    if not tf.is_symbolic_tensor(tensor):
        return None
    operation = tensor.op
    while operation.type in _VALUE_PRESERVING:
        operation = operation.inputs[0].op
    return operation


def ancestors(
    tensors: Iterable[Tensor], through: Callable[[Tensor], bool] = lambda tensor: True
) -> list[Any]:
    """The operations that tensors come from, going back only through the tensors that pass a test."""
    found: dict[Any, None] = {}
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.op not in found and through(tensor):
            found[tensor.op] = None
            waiting += tensor.op.inputs
    return list(found)


def operation_types(operation: Any) -> Iterator[str]:
    yield operation.type
    for graph in inner_graphs(operation):
        for inner in graph.get_operations():
            yield from operation_types(inner)


@dataclass(frozen=True)
class Use:
    """One call of a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def first_input(self) -> Tensor:
        return next(iter((*self.args, *self.kwargs.values())), None)


@dataclass(frozen=True)
class Recording:
    """A traced graph, and how the model's layers made it. Layers go by their paths."""

    graph: Any
    inputs: Tensors
    outputs: Tensors
    layers: dict[str, Any]
    uses: dict[str, list[Use]]
    owners: dict[Any, str]  # operation -> the innermost layer that made it, in the graph's order

    def readers_of(self, variable: Any) -> set[str]:
        """The layers that compute with a Keras variable."""
        handle = variable.value.handle
        inside = (inner for outer, inner in self.graph.captures if outer is handle)
        return {self.owners[op] for tensor in inside for op in tensor.consumers() if op in self.owners}

    def layers_using(self, types: Collection[str]) -> list[str]:
        found = (path for op, path in self.owners.items() if any(one in types for one in operation_types(op)))
        return list(dict.fromkeys(found))


def _would_build(layer: Any) -> bool:
    return (
        not layer.built
        and type(layer).build is not keras.layers.Layer.build
        and not isinstance(layer, keras.Model)
    )


def without_building(root: Any) -> AbstractContextManager[None]:
    """Building a layer would give the user's model random weights."""
    unbuilt = {path: layer for path, layer in walk(root).items() if _would_build(layer)}
    return replaced([(layer, partial(_refuse_building, path)) for path, layer in unbuilt.items()], "build")


def record(root: Any, forward: Forward, signature: Signature, lengths: Lengths | None = None) -> Recording:
    """Trace the model at these lengths, or else at its longest."""
    layers = walk(root)
    uses: dict[str, list[Use]] = defaultdict(list)
    owners: list[str] = []  # by the operations' order
    running, inputs, outputs = [root.name], {}, {}
    graphs: list[Any] = []

    def assign_new_operations() -> None:
        owners.extend([running[-1]] * (graphs[0].num_operations() - len(owners)))

    def call_and_record(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assign_new_operations()
        running.append(path)
        try:
            result = call(*args, **kwargs)
        finally:
            assign_new_operations()
            running.pop()
        if (
            isinstance(result, tuple | list)
            and len(result) == 2
            and is_attention(layers[path])
            and result[1] is not None
        ):
            result = (result[0], tf.identity(result[1]))  # its consumers show whether the weights are read
        uses[path].append(Use(args, kwargs, result))
        return result

    def body(given: Tensors) -> list[Tensor]:
        graphs.append(tf.compat.v1.get_default_graph())
        inputs.update(given)
        outputs.update(forward(given))
        assign_new_operations()
        return list(outputs.values())

    watchers = [(layer, partial(call_and_record, path, layer.call)) for path, layer in layers.items()]
    with replaced(watchers), without_building(root):
        _traced(body, signature, lengths or signature.graphs[-1], "recording")
    by_operation = dict(zip(graphs[0].get_operations(), owners, strict=False))
    return Recording(graphs[0], inputs, outputs, layers, dict(uses), by_operation)
