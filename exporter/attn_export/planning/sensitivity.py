"""How much each product's rounding costs the model's outputs, from one backward pass for each sample."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.quantize.plan import Plan, Projection
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Role, TensorSpec
from attn_runtime.device import system

LOGIT_POSITIONS = 48


class _Probe(Dialect):
    """Runs an unrounded plan. Each token's rounding error is then weighed by the gradient at that token."""

    def __init__(self, rounded: Plan, names: Sequence[str]) -> None:
        self._rounded = {name: replace(rounded.projections[name], is_folded=False) for name in names}
        self.handle = tf.constant(0.0)  # what the gradient is taken for, so that it passes every product
        self.costs: dict[str, float] = defaultdict(float)

    def _weigh(self, name: str, gradient: Tensor, error: Tensor) -> None:
        self.costs[name] += float(tf.reduce_sum(tf.square(tf.reduce_sum(gradient * error, -1))))

    def project(self, x: Tensor, projection: Projection, keep: Tensor | None = None) -> Tensor:
        name, kernel = projection.weights.site, projection.kernel

        @tf.custom_gradient  # a tape would keep a copy of every kernel
        def product(x: Tensor, handle: Tensor) -> Tensor:
            y = Dialect().project(tf.stop_gradient(x), projection, keep)

            def backward(gradient: Tensor) -> Tensor:
                gradient = tf.convert_to_tensor(gradient)
                if name in self._rounded:
                    self._weigh(name, gradient, Dialect().project(x, self._rounded[name], keep) - y)
                before = tf.reshape(np.reshape(gradient, (-1, kernel.shape[1])) @ kernel.T, x.shape)
                return before if keep is None else before * keep, handle

            return y, backward

        return product(x, self.handle)

    def look_up_tied(self, ids: Tensor, projection: Projection, width: int) -> Tensor:
        name, rows = projection.weights.site, super().look_up_tied(ids, projection, width)

        @tf.custom_gradient
        def looked_up(handle: Tensor) -> Tensor:
            def backward(gradient: Tensor) -> Tensor:
                if name in self._rounded:
                    rounded = Dialect().look_up_tied(ids, self._rounded[name], width)
                    self._weigh(name, gradient, rounded - rows)
                return handle

            return rows, backward

        return looked_up(self.handle)


def _direction(spec: TensorSpec, output: Tensor, random: np.random.Generator) -> Tensor:
    """A random one. An error's mean square along it is its relative energy or, for logits, twice its KL."""
    noise = random.standard_normal(output.shape, np.float32)
    if spec.role is not Role.LOGITS:
        return noise / (tf.norm(output) + 1e-30)
    chances = tf.nn.softmax(output)
    noise = noise * tf.sqrt(chances)
    return noise - chances * tf.reduce_sum(noise, -1, keepdims=True)


def rounding_costs(
    survey: Survey, exact: Plan, rounded: Plan, names: Sequence[str], samples: Iterable[Arrays]
) -> dict[str, float]:
    """`exact` has had `BASIS_PASSES`. A product that no gradient reaches, as before an argmax, costs 0."""
    original, probe, random = survey.original, _Probe(rounded, names), np.random.default_rng(0)
    lowered = survey.lowered(exact, probe)

    def forward_and_back(inputs: Tensors) -> Tensors:
        system.release_free_memory()  # the tape holds every activation
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(probe.handle)
            outputs = lowered(inputs)
        floats = [spec for spec in original.signature.outputs if spec.dtype == "float32"]
        directions = [_direction(spec, outputs[spec.name], random) for spec in floats]
        with suppress(LookupError):  # an operator without a gradient
            tape.gradient([outputs[spec.name] for spec in floats], probe.handle, directions)
        return {}

    for sample in samples:
        original.run(forward_and_back, sample, LOGIT_POSITIONS)
    return {name: probe.costs[name] for name in names}
