"""A Keras model, whole or for one of its attention layers."""

from dataclasses import replace
from functools import partial
from typing import Any

import keras

from attn_export.data.dataset import Data
from attn_export.model import attention_layers
from attn_export.model.original import Original
from attn_export.model.patches import observed, walk
from attn_export.model.self_attention import SelfAttention
from attn_export.model.tracing import record
from attn_export.options import Options
from attn_export.sources import single_layer
from attn_export.sources.keras.interface import interface_of
from attn_export.sources.keras.lengths import signature_of
from attn_export.sources.keras.precision import is_half_precision
from attn_export.sources.keras.text.vocabulary import text_signature, with_text
from attn_export.sources.keras.user_code import is_from_keras_2
from attn_export.sources.metadata import as_classifier
from attn_export.sources.names import choose_layer
from attn_runtime.bundle.signature import Role, Signature
from attn_runtime.bundle.task import Classification, Task
from attn_runtime.errors import AttnError

_PROBE_LENGTH = 8
# These count as attention, but cannot be exported alone. AdditiveAttention is an Attention.
_OTHER_ATTENTION = (keras.layers.Attention, keras.layers.GroupQueryAttention)
_SAVE_IT = "It is from Keras 2: save it as .h5 or .keras, and export that file."
_PREPROCESSED = "The model's preprocessor is not in the file. Give the file what that preprocessor returns."
_WIDENED = "The model computes in 16 bits. The original here is the same weights, run in float32."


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
    signature_for = partial(signature_of, model, interface, data=data)
    signature = (
        text_signature(interface.text, options, signature_for) if interface.text else signature_for(options)
    )
    description = f"Keras model {model.name!r}, {model.count_params():,} weights"
    if count := len(layers) + sum(isinstance(layer, _OTHER_ATTENTION) for layer in walk(model).values()):
        description += f", {count} attention layer(s)"
    operations = _operations(model)
    notes = [
        f"Input {spec.name!r} is a mask, as its zeros hide positions. If you leave it out, it is all ones."
        for spec in signature.inputs
        if spec.default is not None
    ]
    if is_half_precision(model):
        notes.append(_WIDENED)
    if getattr(model, "preprocessor", None):
        notes.append(_PREPROCESSED)
    original = Original(
        model.name,
        description,
        model,
        interface.forward,
        signature,
        task=_task(signature),
        notes=tuple(notes),
        is_one_layer=len(operations) == 1 and attention_layers.is_attention(operations[0]),
        any_batch=not interface.batch,
    )
    return with_text(as_classifier(original), interface.text) if interface.text else original


def _operations(model: Any) -> list[Any]:
    return [one for one in getattr(model, "operations", ()) if not isinstance(one, keras.layers.InputLayer)]


def _is_only_a_wrapper(model: Any, options: Options) -> bool:
    """People wrap a layer in a model in order to save it."""
    inner = _operations(model)
    if len(inner) != 1 or len(model.inputs) != 1 or not attention_layers.is_attention(inner[0]):
        return False
    return isinstance(inner[0], SelfAttention) or bool(options.layer_flags) or options.is_integer_only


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
        record(model, interface.forward, signature)
    return [(call, not signature.axes) for call in calls if call]


def _task(signature: Signature) -> Task:
    output, *others = signature.outputs
    if output.role is Role.PROBABILITIES and not others and isinstance(output.shape[-1], int):
        return Classification(output.name, tuple(map(str, range(output.shape[-1]))), scoring="none")
    return Task()


def from_object(built: Any, options: Options, data: Data | None) -> Original:
    if not isinstance(built, keras.layers.Layer):
        advice = f" {_SAVE_IT}" if is_from_keras_2(built) else ""
        raise AttnError(f"the source is a {type(built).__name__}; expected a Keras 3 layer or model.{advice}")
    if attention_layers.is_attention(built):
        return single_layer.from_layer(built, options, data)
    return from_model(built, options, data)
