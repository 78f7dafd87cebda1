"""Attention layers whose maths is known, or shown, to be standard."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model import attention_layers, scores
from attn_export.model.attention_layers import Binder, Call
from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording, Use
from attn_export.quantize.plan import Heads, Plan, Projection
from attn_export.quantize.spill import spilled
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Attention, Linear
from attn_export.sites.dialect import Dialect, Operand
from attn_export.sites.site import Observer, Read, Site, real_rows

OUTPUT = "out"


@dataclass(frozen=True)
class AttentionSite(Site):
    bind: Binder
    groups: tuple[str, ...]  # which of q, k and v share an input: ("qkv",), ("q", "kv"), ...
    returns_weights: bool  # something reads the attention weights, so they must exist whole

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        if not attention_layers.is_attention(layer):
            return None
        uses = recording.uses[path]
        bind = attention_layers.binder(layer, uses[0].first_input.shape[1])
        if bind is None:
            return "its maths is not standard attention"
        read = any(isinstance(use.result, tuple) and use.result[-1].consumers() for use in uses)
        with recording.graph.as_default():
            calls = [bind(*use.args, **use.kwargs) for use in uses]
        inputs = [call.inputs for call in calls if call]
        if len(inputs) < len(calls):
            return "it takes masks or inputs that only its own code understands"
        # Neighbours among q, k and v share one projection if every call gives them the same tensor.
        runs = groupby("qkv", key=lambda letter: [id(tensors[letter]) for tensors in inputs])
        groups = tuple("".join(letters) for _, letters in runs)
        return cls(path, layer, bind, groups, read)

    @property
    def weights(self) -> Attention:
        return attention_layers.read_weights(self.layer)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{self.path}/{part}" for part in (*self.groups, OUTPUT))

    def call_of(self, *args: Any, **kwargs: Any) -> Call:
        call = self.bind(*args, **kwargs)
        assert call is not None, "the survey accepted every call of this layer"
        return call

    def masks_tokens(self, use: Use) -> bool:
        with use.first_input.graph.as_default():
            call = self.call_of(*use.args, **use.kwargs)
        # Queries that attend to another sequence never see each other.
        is_masked = call.mask.causal or bool(call.mask.tensors) or call.real_queries is not None
        return is_masked or self.groups != ("qkv",)

    def reads(self, use: Use) -> Iterator[Read]:
        weights = self.weights
        with use.first_input.graph.as_default():
            given = self.call_of(*use.args, **use.kwargs).inputs
        for group, name in zip(self.groups, self.names, strict=False):
            x = given[group[0]]
            yield Read(
                name,
                x,
                math.prod(x.shape) * sum(weights.parts[letter].outputs for letter in group),
                is_one_token=x.shape[1] == 1,
            )
        # The context is a weighted sum of the values, so it is in their units.
        tokens = math.prod(given["q"].shape[:-1])
        yield Read(
            self.names[-1],
            given["v"],
            tokens * weights.output.kernel.size,
            False,
            given["q"].shape[1] == 1,
        )

    def observe(self, observer: Observer, *args: Any, **kwargs: Any) -> None:
        # Error in a token that every query attends to, such as [SEP], costs far more than in others.
        # The gradient of a random direction of the output measures that, by token and by channel.
        call = self.call_of(*args, **kwargs)
        leaves = {group: tf.identity(call.inputs[group[0]]) for group in self.groups}
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            context, _ = self.reference(call, {one: leaves[group] for group in leaves for one in group})
        kernel = self.weights.output.kernel
        direction = observer.random.standard_normal((*context.shape[:2], kernel.shape[1]), np.float32)
        upstream = tf.matmul(direction, kernel, transpose_b=True)
        real_queries = call.real_queries
        if real_queries is None and "qk" in self.groups[0]:
            real_queries = call.mask.keys
        if real_queries is not None:
            upstream *= real_queries[..., None]
        gradients = tape.gradient(context, leaves, upstream)
        for group, name in zip(self.groups, self.names, strict=False):
            real = real_queries if "q" in group else call.mask.keys
            observer.add(name, real_rows(leaves[group], real), real_rows(gradients[group], real))
        observer.add(self.names[-1], real_rows(context, real_queries))

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        weights = self.weights
        scale = np.float32(weights.scoring.query_scale(weights.depth))
        parts = weights.parts | {"q": Linear(weights.query.kernel * scale, weights.query.bias * scale)}
        *inputs, output = self.names
        joined = (Linear.joined([parts[letter] for letter in group]) for group in self.groups)
        projections = {
            name: Projection.of(name, Linear(spilled(one.kernel), one.bias), seen)
            for name, one in zip(inputs, joined, strict=True)
        }
        heads = Heads(
            weights.heads,
            weights.key_heads,
            dict(zip(self.groups, inputs, strict=True)),
            {letter: linear.outputs for letter, linear in parts.items()},
            output,
            np.zeros(weights.output.inputs, np.float32),
            weights.scoring.is_bilinear,
        )
        return Plan(projections | {output: Projection.of(output, weights.output, seen)}, {self.path: heads})

    def run(self, plan: Plan, dialect: Dialect, *args: Any, **kwargs: Any) -> Any:
        call = self.call_of(*args, **kwargs)
        return call.pack(*self.compute(plan, dialect, call, self.returns_weights))

    def compute(self, plan: Plan, dialect: Dialect, call: Call, whole: bool) -> tuple[Tensor, Tensor | None]:
        heads = plan.attention[self.path]
        mask = replace(call.mask, padding_score=dialect.padding_score, future_score=dialect.future_score)
        cleared = call.blind_rows == "cleared" and call.real_queries is not None
        keep = tf.expand_dims(call.real_queries, -1) if cleared else None
        operands = [
            Operand(
                call.inputs[group[0]], plan.projections[name], tuple(heads.widths[one] for one in group), keep
            )
            for group, name in heads.inputs.items()
        ]
        layout = call.layout or scores.HeadLayout(heads.count, heads.key_count)
        context, weights, value = dialect.attend(operands, layout, mask, whole)
        if call.blind_rows in ("uniform", "zero"):
            call, weights = replace(call, mask=mask), weights if whole else None
            context, weights = self._fill_blind_rows(plan, dialect, call, context, weights, value)
        output = dialect.project(context, plan.projections[heads.output])
        return (output if keep is None else output * keep), weights

    def _fill_blind_rows(
        self, plan: Plan, dialect: Dialect, call: Call, context: Tensor, weights: Tensor | None, value: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Give rows that attend to nothing what Keras gives them, since later layers may read them."""
        batch, heads, keys, depth = value.shape
        queries = context.shape[1]
        sees = dialect.sees_any_key(call.mask, queries, keys)
        if call.real_queries is not None:
            real = tf.reshape(call.real_queries, [-1, 1, queries, 1])
            sees = real if sees is None else sees * real
        if sees is None:
            return context, weights
        if call.blind_rows == "uniform":
            filler = tf.reshape(dialect.mean_value(value), [batch, 1, heads, depth])
        else:
            filler = plan.attention[self.path].zero_context.reshape(1, 1, heads, depth)
        by_token = tf.transpose(sees, [0, 2, 1, 3])
        # Not `1 - by_token`: after a reshape, the TFLite converter swaps that subtraction's operands.
        filled = (tf.reshape(context, [batch, queries, heads, depth]) - filler) * by_token + filler
        if weights is not None:
            weights *= sees
            if call.blind_rows == "uniform":
                weights += (sees - 1) * (-1 / keys)
        return tf.reshape(filled, context.shape), weights

    def reference(self, call: Call, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The joined context and the attention weights, in float, from the unchanged weights."""
        weights = self.weights
        layout = call.layout or scores.HeadLayout(weights.heads, weights.key_heads)
        parts = [
            tf.tensordot(inputs[one], linear.kernel, 1) + linear.bias for one, linear in weights.parts.items()
        ]
        parts[0] *= weights.scoring.query_scale(weights.depth)
        query, key, value = layout.split((part, part.shape[-1:]) for part in parts)
        return scores.attend(query, key, value, call.mask, whole=True)
