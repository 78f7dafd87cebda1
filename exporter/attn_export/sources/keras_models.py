"""A Keras model, whole or for one of its attention layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from attn_export.data.reading import Data
from attn_export.layer import SelfAttention
from attn_export.lowering import attention_layers
from attn_export.lowering.swap import observed, walk
from attn_export.options import TEXT_LENGTHS, Options
from attn_export.original import Original
from attn_export.sources import single_layer
from attn_export.sources.keras_io import Interface, interface_of, probe_inputs, with_outputs
from attn_export.sources.naming import choose_layer
from attn_runtime.errors import AttnError
from attn_runtime.manifest import Signature, Task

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
    signature = _signature(interface, options, data)
    description = (
        f"Keras model {model.name!r}, {model.count_params():,} weights, {len(layers)} attention layer(s)"
    )
    task = _task(model, signature)
    return Original(
        model.name, description, model, interface.forward, signature, task=task, any_batch=not interface.batch
    )


def _is_only_a_wrapper(model: Any, options: Options) -> bool:
    """People wrap a layer in a model in order to save it."""
    inner = [one for one in getattr(model, "operations", ()) if not isinstance(one, keras.layers.InputLayer)]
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
    feed = probe_inputs(interface.inputs, interface.batch or 1, _PROBE_LENGTH)
    with observed([(layer, lambda *args, **kwargs: calls.append(bind(*args, **kwargs)))]):
        interface.forward({name: tf.constant(array) for name, array in feed.items()})
    is_fixed = not any(spec.seq_axes for spec in interface.inputs)
    return [(call, is_fixed) for call in calls if call]


def _signature(interface: Interface, options: Options, data: Data | None) -> Signature:
    def at(*lengths: int) -> Signature:
        batch = options.batch or interface.batch or 1
        return with_outputs(interface.forward, Signature(interface.inputs, (), batch, lengths))

    varying = [spec for spec in interface.inputs if spec.seq_axes]
    if not varying:
        first = interface.inputs[0]
        if options.lengths not in ((), first.shape[1:2]):
            raise AttnError(
                f"--seq-len does not apply: input {first.name!r} is fixed at {first.shape_text()}. "
                "Leave the flag out, or build the model with None as its length."
            )
        return at(0)
    if options.lengths:
        return at(*options.lengths)
    spec = varying[0]
    sample = data.first_array(spec.name) if data else None
    given = None
    if sample is not None and sample.ndim >= len(spec.shape) - 1:
        given = sample.shape[spec.seq_axes[0] - len(spec.shape)]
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


def _task(model: Any, signature: Signature) -> Task:
    last, output = (getattr(model, "layers", None) or [None])[-1], signature.outputs[0]
    is_softmax = (
        isinstance(last, keras.layers.Softmax)
        or getattr(last, "activation", None) is keras.activations.softmax
    )
    if is_softmax and len(signature.outputs) == 1 and isinstance(output.shape[-1], int):
        return Task("classification", output.name, tuple(map(str, range(output.shape[-1]))))
    return Task()
