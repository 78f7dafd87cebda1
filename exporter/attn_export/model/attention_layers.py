"""How to read the weights and the calls of an attention layer: ours, Keras's own, or a user's."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.attention import SUBLAYERS, AttentionLayer
from attn_export.model.keras_private import (
    attention_axes,
    computes_as,
    get_keras_mask,
    set_keras_mask,
    takes_training,
    zeroes_masked_weights,
)
from attn_export.model.original import Tensor, array_of
from attn_export.model.positions import Positions
from attn_export.model.scores import HeadLayout, Mask
from attn_export.model.self_attention import SelfAttention
from attn_export.quantize.weights import Attention, Linear, Scoring
from attn_runtime.errors import AttnError, first_line
from attn_runtime.verify.measures import decibels, energy

MultiHeadAttention = keras.layers.MultiHeadAttention
_MASKS = ("attention_mask", "query_mask", "key_mask", "value_mask")
_HEAD_ATTRIBUTES = ("num_heads", "n_heads", "heads", "nhead")


@dataclass(frozen=True)
class Call:
    """One call of an attention layer, whatever its class calls the arguments."""

    inputs: dict[str, Tensor]  # "q", "k", "v" -> [batch, seq, features]
    pack: Callable[[Tensor, Tensor], Any]  # (output, weights) -> what the layer returns
    mask: Mask = field(default_factory=Mask)
    real_queries: Tensor | None = None  # [batch, queries]
    # What a padded query, or one that sees no key, gets. "cleared": padding is read and written as
    # zeros. "uniform": equal weights on all keys. "zero": no weights. None: nothing reads the result.
    blind_rows: str | None = None
    layout: HeadLayout | None = None  # None for plain heads


Binder = Callable[..., Call | None]  # a layer's arguments -> the call, or None if we cannot rewrite it


def is_attention(layer: Any) -> bool:
    return isinstance(layer, MultiHeadAttention) or all(
        isinstance(getattr(layer, name, None), keras.layers.Dense) for name in SUBLAYERS
    )


def read_weights(layer: Any, heads: int | None = None) -> Attention:
    if isinstance(layer, MultiHeadAttention):
        denses = (layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense)
        linears = [Linear.of(one.kernel, one.bias, 2 if one is layer.output_dense else 1) for one in denses]
        return Attention(layer.num_heads, *linears)
    counts = [getattr(layer, name, None) for name in _HEAD_ATTRIBUTES]
    heads = next((count for count in counts if isinstance(count, int)), heads)
    if heads is None:
        raise AttnError(f"layer {layer.name!r} has no num_heads attribute. Give the count with --heads.")
    denses = tuple(getattr(layer, name) for name in SUBLAYERS)
    query, key, value, output = (Linear.of(array_of(dense.kernel), dense.bias) for dense in denses)
    scoring = layer.scoring if isinstance(layer, AttentionLayer) else Scoring()
    return Attention(heads, query, key, value, output, scoring=scoring)


def call_alone(layer: Any, x: Tensor, mask: Tensor | None = None, causal: bool = False) -> tuple[Tensor, ...]:
    """Self-attention through the layer's own code: the output, then the weights if it returns them."""
    if isinstance(layer, MultiHeadAttention):
        keys = None if mask is None else tf.cast(mask, tf.bool)[:, None, :]
        settings = {"attention_mask": keys, "use_causal_mask": causal, "return_attention_scores": True}
        result = layer(x, x, training=False, **settings)
    else:
        # Besides call(x), users write call(x, mask) and call(v, k, q, mask), with no defaults.
        required = [
            name
            for name, parameter in inspect.signature(layer.call).parameters.items()
            if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        unset: dict[str, Any] = {name: None for name in required if "mask" in name or name == "training"}
        inference = {"training": False} if takes_training(layer) else {}
        with keras.StatelessScope():  # whatever the user's code assigns is dropped
            result = layer(*[x] * max(len(required) - len(unset), 1), **unset | inference)
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def difference_from_standard(layer: Any, weights: Attention, causal: bool, length: int) -> str | None:
    """How the layer's own results differ from standard attention with its weights, if they do."""
    # Inputs of a size that gives scores near 2, where a changed scale or position shows most.
    spread = np.std(weights.query.kernel) * np.std(weights.key.kernel) * weights.query.inputs
    x = np.random.default_rng(0).normal(size=(2, length, weights.query.inputs)) * np.sqrt(2 / (spread or 2))
    probe = tf.constant(x, tf.float32)
    try:
        theirs = call_alone(layer, probe)
        standard = SelfAttention.from_weights(weights, causal=causal)(probe)
    except Exception as error:  # users' code may raise anything
        return f"calling it on one [batch, seq, features] tensor failed ({first_line(error)})"
    tolerance = 70 if layer.compute_dtype in ("float32", "float64") else 25
    for name, own, expected in zip(("output", "attention weights"), theirs, standard, strict=False):
        own, expected = np.asarray(own, np.float32), np.asarray(expected)
        if own.size != expected.size:
            return f"its {name} has shape {list(own.shape)} instead of {list(expected.shape)}"
        snr = decibels(energy(expected), energy(own.reshape(expected.shape) - expected))
        if not (np.isfinite(own).all() and snr >= tolerance):
            return f"its {name} matches to only {snr:.0f} dB"
    return None


def _floats(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else tf.cast(tf.cast(mask, tf.bool), tf.float32)


def _bind_ours(layer: SelfAttention) -> Binder:
    def bind(x: Tensor, mask: Tensor | None = None) -> Call:
        keep = None if mask is None else tf.cast(mask, tf.float32)
        return Call(
            dict.fromkeys("qkv", x), lambda *both: both, Mask(keep, None, layer.causal), keep, "cleared"
        )

    return bind


def _bind_checkpoints(layer: AttentionLayer) -> Binder:
    def bind(x: Tensor, positions: Positions, source: Tensor | None = None) -> Call:
        inputs = dict.fromkeys("kv", x if source is None else source)
        mask, layout = layer.mask_of(positions), layer.layout(positions)
        if layer.first_query_only and not layout.encode:
            return Call({"q": x[:, :1]} | inputs, lambda *both: both, mask, layout=layout)
        return Call({"q": x} | inputs, lambda *both: both, mask, positions.keep, layout=layout)

    return bind


def _over_several_axes(
    layer: Any, tensors: tuple[Tensor, ...], axes: tuple[int, ...], with_scores: bool
) -> Call | None:
    """Attention over the last few axes before the features is attention over one; those before are rows."""
    query, key, _ = tensors
    rank, first = len(query.shape), min(axes)
    if axes != tuple(range(first, rank - 1)) or any(
        one.shape[:first] != query.shape[:first] for one in tensors
    ):
        return None
    if with_scores and first > 1:
        return None
    rows = math.prod(query.shape[:first])
    flat = {id(one): tf.reshape(one, [rows, -1, one.shape[-1]]) for one in tensors}

    def pack(output: Tensor, weights: Tensor) -> Any:
        output = tf.reshape(output, [*query.shape[:-1], *layer.output_dense.kernel.shape[2:]])
        if not with_scores or weights is None:
            return (output, None) if with_scores else output
        return output, tf.reshape(weights, [rows, -1, *query.shape[1:-1], *key.shape[1:-1]])

    return Call({letter: flat[id(one)] for letter, one in zip("qkv", tensors, strict=True)}, pack)


def _bind_stock(layer: Any) -> Binder:
    def bind(*args: Any, **kwargs: Any) -> Call | None:
        given: Any = inspect.signature(MultiHeadAttention.call).bind(layer, *args, **kwargs).arguments.get
        query, value = given("query"), given("value")
        key = value if given("key") is None else given("key")
        originals, axes = (query, key, value), attention_axes(layer)
        if any(len(tensor.shape) != 3 for tensor in originals):
            if any(given(name) is not None for name in _MASKS) or given("use_causal_mask"):
                return None
            return _over_several_axes(layer, originals, axes, given("return_attention_scores"))
        key_masks = [_floats(given(name)) for name in ("key_mask", "value_mask") if given(name) is not None]
        pairs = _floats(given("attention_mask"))
        while pairs is not None and len(pairs.shape) < 4:
            pairs = tf.expand_dims(pairs, -3)
        if pairs is not None and pairs.shape[1:3] == (1, 1):
            key_masks, pairs = [*key_masks, tf.broadcast_to(pairs[:, 0, 0], key.shape[:2])], None
        elif pairs is not None:
            pairs = tf.broadcast_to(pairs, [*pairs.shape[:2], query.shape[1], key.shape[1]])
        with_scores = given("return_attention_scores")

        def pack(output: Tensor, weights: Tensor) -> Any:
            output = tf.reshape(output, [*query.shape[:2], *layer.output_dense.kernel.shape[2:]])
            # Keras's layer moves the query's implicit mask to the output, and takes it off its inputs.
            implicit = get_keras_mask(query)
            for tensor in (query, key, value):
                set_keras_mask(tensor, None)
            set_keras_mask(output, implicit)
            return (output, weights) if with_scores else output

        keys = reduce(tf.multiply, key_masks) if key_masks else None
        return Call(
            {"q": query, "k": key, "v": value},
            pack,
            Mask(keys, pairs, bool(given("use_causal_mask"))),
            _floats(get_keras_mask(query)),  # Keras reads this in place of its query_mask argument
            # Keras has two code paths, and they disagree about rows with nothing to attend to.
            "zero" if (with_scores or layer.dropout > 0) and zeroes_masked_weights(layer) else "uniform",
        )

    return bind


def _bind_users(returns_weights: bool) -> Binder:
    def bind(*args: Any, **kwargs: Any) -> Call | None:
        extras = [value for name, value in kwargs.items() if name != "training"]
        if not args or any(value is not None and value is not args[0] for value in (*args, *extras)):
            return None  # a mask or a second input, whose meaning only the user's code knows
        return Call(dict.fromkeys("qkv", args[0]), lambda *both: both if returns_weights else both[0])

    return bind


def is_ours(layer: Any) -> bool:
    return type(layer).call is SelfAttention.call


def is_stock(layer: Any) -> bool:
    if not isinstance(layer, MultiHeadAttention):
        return False
    config = layer.get_config()
    unchanged = computes_as(layer, MultiHeadAttention)
    return unchanged and not config["use_gate"] and config["sliding_window"] is None


def binder(layer: Any, length: int) -> Binder | None:
    """How to read this layer's calls; None unless its maths is known or shown to be standard."""
    if is_ours(layer):
        return _bind_ours(layer)
    if type(layer) is AttentionLayer:
        return _bind_checkpoints(layer)
    if isinstance(layer, MultiHeadAttention):
        return _bind_stock(layer) if is_stock(layer) else None
    if not any(isinstance(getattr(layer, name, None), int) for name in _HEAD_ATTRIBUTES):
        return None
    weights = read_weights(layer)
    if difference_from_standard(layer, weights, causal=False, length=length):
        return None
    return _bind_users(len(call_alone(layer, tf.zeros((1, length, weights.query.inputs)))) == 2)
