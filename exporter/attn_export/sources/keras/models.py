"""A Keras model, whole or for one of its attention layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras

from attn_export.data.reading import Data
from attn_export.model import attention_layers
from attn_export.model.original import Original
from attn_export.model.self_attention import SelfAttention
from attn_export.model.shadowing import observed, walk
from attn_export.model.tracing import record
from attn_export.options import TEXT_LENGTHS, Options
from attn_export.sources import single_layer
from attn_export.sources.keras.interface import Interface, interface_of
from attn_export.sources.keras.padding import with_padding
from attn_export.sources.keras.tensors import with_outputs
from attn_export.sources.naming import choose_layer
from attn_runtime.bundle.signature import Role, Signature
from attn_runtime.bundle.task import Classification, Task
from attn_runtime.errors import AttnError

_PROBE_LENGTH = 8


def from_model(model: Any, options: Options, data: Data | None) -> Original:
    if not model.weights:
        raise AttnError(f"{model.name!r} has no weights yet. Build or call it, and load its weights, first.")
    layers = {path: layer for path, layer in walk(model).items() if attention_layers.is_attention(layer)}
    if options.layer is not None or _is_only_a_wrapper(model, options):
        name = choose_layer(list(layers), options.layer, f"model {model.name!r}")
        return _one_layer(model, name, layers[name], options, data)
    options.require_whole_model()

    interface = interface_of(model, data)
    if interface.batch and options.batch not in (None, interface.batch):
        raise AttnError(f"--batch is {options.batch}, but the model fixes it at {interface.batch}.")
    signature = _signature(model, interface, options, data)
    description = (
        f"Keras model {model.name!r}, {model.count_params():,} weights, {len(layers)} attention layer(s)"
    )
    operations = _operations(model)
    return Original(
        model.name,
        description,
        model,
        interface.forward,
        signature,
        task=_task(signature),
        is_one_layer=len(operations) == 1 and attention_layers.is_attention(operations[0]),
        any_batch=not interface.batch,
    )


def _operations(model: Any) -> list[Any]:
    return [one for one in getattr(model, "operations", ()) if not isinstance(one, keras.layers.InputLayer)]


def _is_only_a_wrapper(model: Any, options: Options) -> bool:
    """People wrap a layer in a model in order to save it."""
    inner = _operations(model)
    if len(inner) != 1 or len(model.inputs) != 1 or not attention_layers.is_attention(inner[0]):
        return False
    return isinstance(inner[0], SelfAttention) or bool(options.layer_flags)


def _one_layer(model: Any, name: str, layer: Any, options: Options, data: Data | None) -> Original:
    length, notes = None, []
    for call, is_fixed in _calls_of(model, layer):
        if not call.inputs["q"] is call.inputs["k"] is call.inputs["v"]:
            raise AttnError(f"layer {name!r} is used as cross-attention. Export the whole model instead.")
        length = call.inputs["q"].shape[1] if is_fixed else None
        options = replace(options, causal=options.causal or call.mask.causal)
        if call.mask.pairs is not None or (call.mask.keys is not None and not options.padding_mask):
            notes = [
                f"The model gives {name!r} a mask; alone it has only --padding-mask and --causal, if given."
            ]
    original = single_layer.from_layer(layer, options, data, length)
    return replace(
        original, description=f"layer {name!r}, {original.description}", notes=(*original.notes, *notes)
    )


def _calls_of(model: Any, layer: Any) -> list[tuple[attention_layers.Call, bool]]:
    """How the model calls the layer, and whether at a fixed length, as far as that can be seen."""
    bind = attention_layers.binder(layer, _PROBE_LENGTH)
    if bind is None or not getattr(model, "inputs", None):
        return []
    interface, calls = interface_of(model, None), []
    signature = interface.signature(interface.batch or 1, (_PROBE_LENGTH,))
    with observed([(layer, lambda *args, **kwargs: calls.append(bind(*args, **kwargs)))]):
        record(model, interface.forward, signature, signature.graphs[-1])
    return [(call, not signature.axes) for call in calls if call]


def _signature(model: Any, interface: Interface, options: Options, data: Data | None) -> Signature:
    def at(*lengths: int) -> Signature:
        bare = interface.signature(options.batch or interface.batch or 1, lengths)
        return with_padding(interface.forward, with_outputs(model, interface.forward, bare), data)

    varying = [spec for spec in interface.inputs if spec.length_axes]
    if not varying:
        first = interface.inputs[0]
        if options.lengths not in ((), first.shape[1:2]):
            raise AttnError(
                f"--seq-len does not apply: input {first.name!r} is fixed at {first.shape_text()}. "
                "Leave the flag out, or build the model with None as its length."
            )
        return at()
    if options.lengths:
        return at(*options.lengths)
    spec = varying[0]
    sample = data.first_array(spec.name) if data else None
    given = None
    if sample is not None and sample.ndim >= len(spec.shape) - 1:
        given = sample.shape[min(spec.length_axes) - len(spec.shape)]
    if len(spec.shape) == 2:  # token ids
        longest = given or TEXT_LENGTHS[-1]
        signature = at(*(length for length in TEXT_LENGTHS if length < longest), longest)
        if signature.pads:
            return signature
    if given is None:
        raise AttnError(
            f"input {spec.name!r} is {spec.shape_text()}, and files have fixed shapes. Give --seq-len N."
        )
    return at(given)


def _task(signature: Signature) -> Task:
    output, *others = signature.outputs
    if output.role is Role.PROBABILITIES and not others and isinstance(output.shape[-1], int):
        return Classification(output.name, tuple(map(str, range(output.shape[-1]))), scoring="none")
    return Task()


def from_object(built: Any, options: Options, data: Data | None) -> Original:
    if not isinstance(built, keras.layers.Layer):
        raise AttnError(f"the source is a {type(built).__name__}; expected a Keras 3 layer or model.")
    if attention_layers.is_attention(built):
        return single_layer.from_layer(built, options, data)
    return from_model(built, options, data)
