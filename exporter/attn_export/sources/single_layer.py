"""One attention layer as a model of its own, with the documented inputs and outputs."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.data.dataset import Data
from attn_export.model import attention_layers
from attn_export.model.attention import SUBLAYERS
from attn_export.model.original import Original, Tensors
from attn_export.model.patches import walk
from attn_export.model.self_attention import SelfAttention
from attn_export.options import (
    STANDARD_BATCH,
    STANDARD_HEADS,
    STANDARD_LENGTH,
    STANDARD_WIDTH,
    Options,
    require_scores_fit,
)
from attn_export.quantize.weights import Attention, Linear
from attn_export.sources.names import OWN_CODE
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError


def standard_example(options: Options, data: Data | None) -> Original:
    heads, width = options.heads or STANDARD_HEADS, options.d_model or STANDARD_WIDTH
    if options.layer is not None:
        raise AttnError("--layer picks a layer out of a SOURCE, and none was given.")
    # Keras's default initial weights: Glorot uniform kernels and zero biases.
    random, limit = np.random.default_rng(options.seed), np.sqrt(3 / width)
    linears = [Linear.of(random.uniform(-limit, limit, (width, width)), None) for _ in SUBLAYERS]
    original = from_weights(Attention(heads, *linears), options, data)
    description = f"the standard example, untrained (seed {options.seed}): {original.description}"
    return replace(original, description=description, uniform_inputs=True)


def from_weights(
    weights: Attention, options: Options, data: Data | None, length: int | None = None
) -> Original:
    """`length` is the default for when neither the options nor the data give one."""
    for flag, given, found in (
        ("--heads", options.heads, weights.heads),
        ("--d-model", options.d_model, weights.output.outputs),
    ):
        if given not in (None, found):
            raise AttnError(f"{flag} is {given}, but the source has {found}. Leave the flag out.")
    signature = _signature(weights, options, data, length)
    require_scores_fit(signature.batch, weights.heads, signature.lengths[-1])
    layer = SelfAttention.from_weights(weights, causal=options.causal, name="attention")

    def forward(inputs: Tensors) -> Tensors:
        return _named(signature, layer(inputs["x"], mask=inputs.get("mask")))

    masks = [flag[2:].replace("-", " ") for flag in options.layer_flags]
    description = ", ".join([f"{weights.heads} heads", f"width {weights.output.outputs}", *masks])
    return Original("self-attention", description, layer, forward, signature, is_one_layer=True)


def from_layer(layer: Any, options: Options, data: Data | None, length: int | None = None) -> Original:
    if not layer.weights or not all(inner.built for inner in walk(layer).values() if hasattr(inner, "units")):
        raise AttnError(f"layer {layer.name!r} has no weights yet. Call it once, or load its weights, first.")
    weights = attention_layers.read_weights(layer, options.heads)
    is_causal = isinstance(layer, SelfAttention) and layer.causal
    options = replace(options, causal=options.causal or is_causal)
    original = from_weights(weights, options, data, length)
    signature = original.signature
    if not all(np.isfinite(variable.numpy()).all() for variable in layer.weights):
        return original  # the survey names the tensor
    difference = attention_layers.difference_from_standard(
        layer, weights, is_causal, max(signature.lengths[-1], 2)
    )
    if difference:
        raise AttnError(
            f"layer {layer.name!r} is not standard scaled dot-product self-attention: {difference}. "
            "Another scale, rotary positions or an extra step would do this. To export it as it is, "
            "put it in "
            f"a keras.Model and export that, or {OWN_CODE}."
        )
    is_stock = attention_layers.is_stock(layer)
    judges_masks = is_stock or (attention_layers.is_ours(layer) and is_causal == options.causal)
    if layer.compute_dtype != "float32" or ((signature.mask or options.causal) and not judges_masks):
        note = f"{layer.name!r} is standard attention, so a float32 copy with these masks is the original."
        return replace(original, name=layer.name, notes=(note,))

    def judge(inputs: Tensors) -> Tensors:
        output, *rest = attention_layers.call_alone(layer, inputs["x"], inputs.get("mask"), options.causal)
        output = tf.reshape(output, [*inputs["x"].shape[:2], -1])
        if options.attention_weights and not rest:
            rest = [original.forward(inputs)["attention_weights"]]
        return _named(signature, (output, *rest))

    return replace(original, name=layer.name, judge=judge)


def _named(signature: Signature, results: Any) -> Tensors:
    return {spec.name: result for spec, result in zip(signature.outputs, results, strict=False)}


def _signature(weights: Attention, options: Options, data: Data | None, length: int | None) -> Signature:
    sample = data.first_array("x") if data else None
    if sample is not None and sample.ndim in (2, 3) and sample.size:
        length = sample.shape[-2]
    inputs = [TensorSpec("x", "float32", (BATCH, SEQ, weights.query.inputs))]
    outputs = [TensorSpec("output", "float32", (BATCH, SEQ, weights.output.outputs))]
    if options.padding_mask:
        inputs.append(TensorSpec("mask", "int32", (BATCH, SEQ), limit=2, default=1, role=Role.MASK))
    if options.attention_weights and not options.is_integer_only:
        outputs.append(
            TensorSpec("attention_weights", "float32", (BATCH, weights.heads, SEQ, SEQ), role=Role.ATTENTION)
        )
    axis = Axis(SEQ, options.lengths or (length or STANDARD_LENGTH,), options.padding_mask or options.causal)
    return Signature(tuple(inputs), tuple(outputs), options.batch or STANDARD_BATCH, (axis,))
