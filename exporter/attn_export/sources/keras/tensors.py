"""Learn from a trace what a Keras model's tensors are: the outputs' shapes, and what each one means."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras

from attn_export.model.attention_layers import is_attention
from attn_export.model.original import Forward, Tensor
from attn_export.model.tracing import Recording, origin, record
from attn_runtime.bundle.signature import BATCH, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError

_UNREPEATABLE = {
    *("AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp"),
    *("ResourceScatterAdd", "ResourceScatterNdAdd", "ResourceScatterNdUpdate", "ResourceScatterUpdate"),
    *("Multinomial", "RandomShuffle", "RandomStandardNormal", "RandomUniform", "RandomUniformInt"),
    "TruncatedNormal",
}


def with_outputs(model: Any, forward: Forward, signature: Signature) -> Signature:
    """An output's length axes are those that change when an input's does."""
    longest = signature.graphs[-1]
    recording = record(model, forward, signature, longest)
    _require_repeatable(recording)
    shapes: dict[str, list[Any]] = {}
    for name, tensor in recording.outputs.items():
        if not tensor.shape.rank or tensor.shape[0] not in (None, signature.batch):
            raise AttnError(
                f"output {name!r} has shape {tensor.shape}; expected the batch as its first axis."
            )
        shapes[name] = [BATCH, *tensor.shape[1:]]
    for index, axis in enumerate(signature.axes):
        shorter = axis.lengths[0] if axis.lengths[1:] else (axis.lengths[0] + 1) // 2
        try:
            other = record(model, forward, signature, (*longest[:index], shorter, *longest[index + 1 :]))
        except AttnError:  # it takes one length only; if more were asked for, conversion says so
            continue
        for name, shape in shapes.items():
            pairs = zip(recording.outputs[name].shape, other.outputs[name].shape, strict=True)
            for at, (long, short) in enumerate(pairs):
                if at and long != short:
                    shape[at] = axis.name if (long, short) == (longest[index], shorter) else None
    outputs = (
        TensorSpec(name, tensor.dtype.name, tuple(shapes[name]), role=_role(tensor, recording))
        for name, tensor in recording.outputs.items()
    )
    inputs = (_with_limit(spec, recording) for spec in signature.inputs)
    return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))


def _require_repeatable(recording: Recording) -> None:
    """Running such a model would change the user's object, and a file would freeze one random draw."""
    culprits = recording.layers_using(_UNREPEATABLE)
    if culprits:
        raise AttnError(
            f"layer {culprits[0]!r} draws random numbers or changes its own state even in `predict`, so no "
            "file can match it. Remove training=True or stateful=True, and pass `training` on in your `call`."
        )


def _role(tensor: Tensor, recording: Recording) -> Role:
    attention = (uses for path, uses in recording.uses.items() if is_attention(recording.layers[path]))
    maps = [use.result[-1] for uses in attention for use in uses if isinstance(use.result, tuple)]
    maker = origin(tensor)
    if tensor.shape.rank == 4 and any(maker is origin(one) for one in maps):
        return Role.ATTENTION
    if maker and maker.type == "Softmax" and maker.outputs[0].shape[-1] == tensor.shape[-1]:
        return Role.PROBABILITIES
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
