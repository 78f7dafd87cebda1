"""Learn from a trace what a Keras model's tensors are: the outputs' shapes, and what each one means."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.attention_layers import is_attention
from attn_export.model.original import Forward, Tensor, run_eagerly
from attn_export.model.tracing import Recording, ancestors, origin, record
from attn_export.sources.keras.masks import with_masks
from attn_export.sources.keras.probes import random_probe
from attn_runtime.bundle.signature import BATCH, Lengths, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError

_UNREPEATABLE = {
    *("AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp"),
    *("ResourceScatterAdd", "ResourceScatterNdAdd", "ResourceScatterNdUpdate", "ResourceScatterUpdate"),
    *("Multinomial", "RandomShuffle", "RandomStandardNormal", "RandomUniform", "RandomUniformInt"),
    "TruncatedNormal",
}
_SELECTING = {"DynamicPartition", "ListDiff", "NonMaxSuppressionV3", "Unique", "UniqueWithCounts", "Where"}


def with_outputs(model: Any, forward: Forward, signature: Signature) -> Signature:
    """An output's length axes are those that change when an input's does."""
    longest = signature.graphs[-1]
    recording = record_repeatable(model, forward, signature)
    signature = replace(signature, inputs=tuple(_with_limit(spec, recording) for spec in signature.inputs))
    signature = with_masks(forward, signature, recording)
    sizes = _output_shapes(recording, forward, signature, longest)
    shapes: dict[str, list[Any]] = {}
    for name, found in sizes.items():
        if found[:1] != [signature.batch]:
            raise AttnError(f"output {name!r} has shape {found}; expected the batch as its first axis.")
        shapes[name] = [BATCH, *found[1:]]
    for index, axis in enumerate(signature.axes):
        shorter = axis.lengths[0] if axis.lengths[1:] else (axis.lengths[0] + 1) // 2
        lengths = (*longest[:index], shorter, *longest[index + 1 :])
        try:
            other = _output_shapes(record(model, forward, signature, lengths), forward, signature, lengths)
        except AttnError:  # it takes one length only; if more were asked for, conversion says so
            continue
        for name, shape in shapes.items():
            pairs = zip(sizes[name], other[name], strict=True)
            for at, (long, short) in enumerate(pairs):
                if at and long != short:
                    shape[at] = axis.name if (long, short) == (longest[index], shorter) else None
    outputs = (
        TensorSpec(name, tensor.dtype.name, tuple(shapes[name]), role=_role(tensor, recording))
        for name, tensor in recording.outputs.items()
    )
    return replace(signature, outputs=tuple(outputs))


def record_repeatable(model: Any, forward: Forward, signature: Signature) -> Recording:
    """Running any other model would change the user's object, and a file would freeze one random draw."""
    recording = record(model, forward, signature)
    for path in recording.layers_using(_UNREPEATABLE)[:1]:
        raise AttnError(
            f"layer {path!r} draws random numbers or changes its own state even in `predict`, so no "
            "file can match it. Remove training=True, and pass `training` on in your `call`; "
            "or remove stateful=True, and export with --stream to keep the state."
        )
    return recording


def _output_shapes(
    recording: Recording, forward: Forward, signature: Signature, lengths: Lengths
) -> dict[str, list[int]]:
    """Where the trace cannot tell a shape, as after a loop, a few real runs do."""
    shapes = {name: tensor.shape for name, tensor in recording.outputs.items()}
    for name in [name for name, shape in shapes.items() if not shape.is_fully_defined()]:
        random = np.random.default_rng(0)
        probes = (random_probe(signature, lengths, level, random) for level in (1.0, -1.0, 1e-3, 1e2))
        found = [tf.TensorShape(run_eagerly(forward, probe)[name].shape) for probe in probes]
        unshaped = ancestors([recording.outputs[name]], lambda one: not one.shape.is_fully_defined())
        selections = [recording.owners[operation] for operation in unshaped if operation.type in _SELECTING]
        if any(shape != found[0] for shape in found):
            cause = f", since layer {selections[0]!r} selects by value" if selections else ""
            raise AttnError(
                f"the shape of output {name!r} depends on the input's values{cause}, and files have fixed "
                "shapes. Return the whole tensor with a mask or a count, and select outside the model."
            )
        if selections:  # a few runs with one shape prove nothing then
            raise AttnError(
                f"layer {selections[0]!r} selects or repeats by value, so nothing fixes the shape of output "
                f"{name!r}. If the layer cuts or pads its result to one shape, state that with "
                "tf.ensure_shape. Otherwise return the whole tensor with a mask or a count."
            )
        shapes[name] = found[0]
    return {name: shape.as_list() for name, shape in shapes.items()}


def _role(tensor: Tensor, recording: Recording) -> Role:
    attention = (uses for path, uses in recording.uses.items() if is_attention(recording.layers[path]))
    maps = [use.result[-1] for uses in attention for use in uses if isinstance(use.result, tuple)]
    maker = origin(tensor)
    if tensor.shape.rank == 4 and any(maker is origin(one) for one in maps):
        return Role.ATTENTION
    if maker and maker.type == "Softmax" and maker.outputs[0].shape[-1] == tensor.shape[-1]:
        return Role.PROBABILITIES
    if maker and maker.type == "Sigmoid":
        return Role.SIGMOID
    return Role.RANKING if maker and maker.type == "TopKV2" and tensor.dtype.is_integer else Role.VALUES


def _with_limit(spec: TensorSpec, recording: Recording) -> TensorSpec:
    sizes = [
        layer.input_dim
        for path, layer in recording.layers.items()
        if isinstance(layer, keras.layers.Embedding)
        for use in recording.uses.get(path, ())
        if origin(use.first_input) is recording.inputs[spec.name].op
    ]
    return replace(spec, limit=min(sizes), role=Role.TOKENS) if sizes else spec
