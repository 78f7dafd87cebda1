"""Sites: the layers whose weights the plan replaces, and what each does in place of its own call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.lowering import core
from attn_export.lowering.attention_layers import Binder, Call
from attn_export.lowering.dialect import Dialect, Operand, Window
from attn_export.original import Tensor
from attn_export.quantize.attention import OUTPUT, rewrite
from attn_export.quantize.projection import (
    Product,
    Stored,
    keep_float,
    quantize,
    store_floats,
    store_integers,
)
from attn_export.quantize.statistics import Moments
from attn_export.recipe import Recipe
from attn_export.weights import Attention, Linear

Plan = Mapping[str, Any]  # site name -> Projection or Stored, and the few constants that go with them


@dataclass(frozen=True)
class Site(ABC):
    path: str
    layer: Any

    @property
    def names(self) -> tuple[str, ...]:
        """Its keys in the recipe, the manifest and the report."""
        return (self.path,)

    @abstractmethod
    def plan(self, seen: Mapping[str, Moments], recipe: Recipe) -> Plan: ...

    @abstractmethod
    def run(self, plan: Plan, dialect: Dialect, *args: Any, **kwargs: Any) -> Any: ...


def make_plan(sites: Iterable[Site], seen: Mapping[str, Moments], recipe: Recipe) -> Plan:
    return {name: planned for site in sites for name, planned in site.plan(seen, recipe).items()}


def site_names(sites: Iterable[Site]) -> tuple[str, ...]:
    return tuple(name for site in sites for name in site.names)


def _plan_product(name: str, product: Product, recipe: Recipe) -> Any:
    if recipe.is_quantized and name not in recipe.float_sites:
        return quantize(name, product, recipe)
    return keep_float(name, product, recipe.precision)


def _activate(layer: Any, dialect: Dialect, x: Tensor, weights: Stored) -> Tensor:
    exact = weights.scales is None  # next to integer weights, the approximation's error is lost
    return dialect.gelu(x, exact) if layer.activation is keras.activations.gelu else layer.activation(x)


@dataclass(frozen=True)
class DenseSite(Site):
    input_axes: int = 1  # EinsumDense may sum over several

    def linear(self) -> Linear:
        return Linear.of(self.layer.kernel, self.layer.bias, self.input_axes)

    def flatten(self, x: Tensor) -> Tensor:
        return tf.reshape(x, [*x.shape[: -self.input_axes], -1])

    def plan(self, seen: Mapping[str, Moments], recipe: Recipe) -> Plan:
        linear = self.linear()
        moments = seen.get(self.path) or Moments.unknown(linear.inputs)
        centred = Linear(linear.kernel, linear.bias + moments.mean @ linear.kernel)
        return {self.path: _plan_product(self.path, Product(centred, moments), recipe)}

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor, training: Any = None) -> Tensor:
        y = dialect.project(self.flatten(inputs), plan[self.path])
        y = tf.reshape(y, [*y.shape[:-1], *self.layer.kernel.shape[self.input_axes :]])
        return _activate(self.layer, dialect, y, plan[self.path].weights)


@dataclass(frozen=True)
class AttentionSite(Site):
    weights: Attention
    bind: Binder
    groups: tuple[str, ...]  # which of q, k and v share an input: ("qkv",), ("q", "kv"), ...
    returns_weights: bool  # something reads the attention weights, so they must exist whole

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.path}/{part}" for part in (*self.groups, OUTPUT))

    def plan(self, seen: Mapping[str, Moments], recipe: Recipe) -> Plan:
        own = {name.rpartition("/")[2]: seen[name] for name in self.names if name in seen}
        rewritten = rewrite(self.weights, self.groups, own, balance=recipe.is_quantized)
        plan = {
            name: _plan_product(name, product, recipe)
            for name, product in zip(self.names, rewritten.products.values(), strict=True)
        }
        return {**plan, f"{self.path}/zero_context": rewritten.zero_context}

    def run(self, plan: Plan, dialect: Dialect, *args: Any, **kwargs: Any) -> Any:
        call = self.bind(*args, **kwargs)
        assert call is not None, "the survey accepted every call of this layer"
        return call.pack(*self.compute(plan, dialect, call, self.returns_weights))

    def compute(self, plan: Plan, dialect: Dialect, call: Call, whole: bool) -> tuple[Tensor, Tensor | None]:
        cleared = call.blind_rows == "cleared" and call.real_queries is not None
        keep = tf.expand_dims(call.real_queries, -1) if cleared else None
        parts = self.weights.parts
        operands = [
            Operand(call.inputs[group[0]], plan[name], tuple(parts[letter].outputs for letter in group), keep)
            for group, name in zip(self.groups, self.names, strict=False)
        ]
        context, weights, value = dialect.attend(operands, self.weights.heads, call.mask, whole)
        if call.blind_rows in ("uniform", "zero"):
            context, weights = self._fill_blind_rows(plan, call, context, weights if whole else None, value)
        output = dialect.project(context, plan[self.names[-1]])
        return (output if keep is None else output * keep), weights

    def _fill_blind_rows(
        self, plan: Plan, call: Call, context: Tensor, weights: Tensor | None, value: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Give rows that attend to nothing what Keras gives them, since later layers may read them."""
        batch, heads, keys, depth = value.shape
        queries = context.shape[1]
        sees = call.mask.sees_any_key(queries, keys)
        if call.real_queries is not None:
            real = tf.reshape(call.real_queries, [-1, 1, queries, 1])
            sees = real if sees is None else sees * real
        if sees is None:
            return context, weights
        if call.blind_rows == "uniform":
            filler = tf.reshape(tf.reduce_mean(value, 2), [batch, 1, heads, depth])
        else:
            filler = plan[f"{self.path}/zero_context"].reshape(1, 1, heads, depth)
        by_token = tf.transpose(sees, [0, 2, 1, 3])
        # Not `1 - by_token`: after a reshape, the TFLite converter swaps that subtraction's operands.
        filled = (tf.reshape(context, [batch, queries, heads, depth]) - filler) * by_token + filler
        return tf.reshape(filled, context.shape), None if weights is None else weights * sees

    def reference(self, call: Call, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The joined context and the attention weights, in float, from the unchanged weights."""
        query, key, value = (
            core.split_heads(tf.tensordot(inputs[letter], linear.kernel, 1) + linear.bias, self.weights.heads)
            for letter, linear in self.weights.parts.items()
        )
        context, weights = core.attend(query * self.weights.depth**-0.5, key, value, call.mask, whole=True)
        return core.join_heads(context), weights


@dataclass(frozen=True)
class TableSite(Site):
    def plan(self, seen: Mapping[str, Moments], recipe: Recipe) -> Plan:
        table = np.asarray(self.layer.embeddings).T  # one scale per row of the table
        if recipe.precision == "float32" or self.path in recipe.float_sites:
            return {self.path: store_floats(self.path, table, "float32")}
        # TFLite cannot gather from fp16; int16 takes the same room.
        return {self.path: store_integers(self.path, table, 16 if recipe.precision == "fp16" else 8)}

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        return dialect.look_up(tf.cast(inputs, tf.int32), plan[self.path])


@dataclass(frozen=True)
class ConvolutionSite(Site):
    def plan(self, seen: Mapping[str, Moments], recipe: Recipe) -> Plan:
        kernel = np.asarray(self.layer.kernel)
        kernel = kernel.reshape(-1, *kernel.shape[-3:])  # Conv1D is Conv2D on one row
        if recipe.is_quantized and self.path not in recipe.float_sites:
            stored = store_integers(self.path, kernel, 8)
        else:
            stored = store_floats(self.path, kernel, recipe.precision)
        bias = (
            np.asarray(self.layer.bias) if self.layer.use_bias else np.zeros(self.layer.filters, np.float32)
        )
        return {self.path: (stored, bias)}

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        layer, is_1d = self.layer, len(inputs.shape) == 3
        strides, dilation = ((1, *sizes)[-2:] for sizes in (layer.strides, layer.dilation_rate))
        kernel, bias = plan[self.path]
        window = Window(strides, dilation, layer.padding.upper())
        y = dialect.convolve(tf.expand_dims(inputs, 1) if is_1d else inputs, kernel, bias, window)
        return _activate(layer, dialect, tf.squeeze(y, 1) if is_1d else y, kernel)


@dataclass(frozen=True)
class NormSite(Site):
    """Not quantized. Spelled out, it is faster than onnxruntime's kernel and exact for constant tokens."""

    width: int

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def plan(self, seen: Mapping[str, Moments], recipe: Recipe) -> Plan:
        layer, ones = self.layer, np.ones(self.width, np.float32)
        gamma = ones if layer.gamma is None else np.asarray(layer.gamma)
        return {self.path: (gamma, 0 * ones if layer.beta is None else np.asarray(layer.beta))}

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        gamma, beta = plan[self.path]
        centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
        variance = tf.reduce_mean(centred * centred, -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + self.layer.epsilon) * gamma + beta
