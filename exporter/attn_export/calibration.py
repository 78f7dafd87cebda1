"""Run samples through the original and gather each site's input statistics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask

from attn_export.lowering.sites import AttentionSite, DenseSite, Site
from attn_export.lowering.swap import observed
from attn_export.original import Original, Tensor
from attn_export.quantize.statistics import MIN_TOKENS, Moments, RunningMoments
from attn_runtime.arrays import Array, Arrays
from attn_runtime.errors import AttnError


def real_rows(x: Tensor, *masks: Tensor | None) -> Array:
    """[..., channels] -> [tokens, channels], without the padding of the first mask that fits."""
    array = np.asarray(x)
    fitting = [mask for mask in masks if mask is not None and tuple(mask.shape) == array.shape[:-1]]
    return array[np.asarray(fitting[0]) != 0] if fitting else array.reshape(-1, array.shape[-1])


class _Collector:
    def __init__(self, seed: int) -> None:
        self.running: dict[str, RunningMoments] = {}
        self.model_mask: Array | None = None
        self._random = np.random.default_rng(seed)

    def _add(self, name: str, tokens: Array, gradients: Array | None = None) -> None:
        if not np.isfinite(np.vdot(tokens, tokens)):
            raise AttnError(f"the calibration data gives NaN or infinity at {name}. Check the data's scale.")
        if name not in self.running:
            self.running[name] = RunningMoments(tokens.shape[1])
        self.running[name].add(tokens, gradients)

    def dense(self, site: DenseSite, inputs: Tensor, training: Any = None) -> None:
        self._add(site.path, real_rows(site.flatten(inputs), get_keras_mask(inputs), self.model_mask))

    def attention(self, site: AttentionSite, *args: Any, **kwargs: Any) -> None:
        # Error in a token that every query attends to, such as [SEP], costs far more than in others.
        # The gradient of a random direction of the output measures that, by token and by channel.
        call = site.bind(*args, **kwargs)
        assert call is not None
        leaves = {group: tf.identity(call.inputs[group[0]]) for group in site.groups}
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            context, _ = site.reference(call, {one: leaves[group] for group in leaves for one in group})
        kernel = site.weights.output.kernel
        direction = self._random.standard_normal((*context.shape[:2], kernel.shape[1]), np.float32)
        upstream = tf.matmul(direction, kernel, transpose_b=True)
        real_queries = call.real_queries
        if real_queries is None and "qk" in site.groups[0]:
            real_queries = call.mask.keys
        if real_queries is not None:
            upstream *= real_queries[..., None]
        gradients = tape.gradient(context, leaves, upstream)
        for group, name in zip(site.groups, site.names, strict=False):
            real = real_queries if "q" in group else call.mask.keys
            self._add(name, real_rows(leaves[group], real), real_rows(gradients[group], real))
        self._add(site.names[-1], real_rows(context, real_queries))


def calibrate(
    original: Original, sites: Sequence[Site], batches: Iterable[Arrays], seed: int
) -> dict[str, Moments]:
    collector = _Collector(seed)
    watchers = [(site.layer, partial(collector.dense, site)) for site in sites if isinstance(site, DenseSite)]
    watchers += [
        (one.layer, partial(collector.attention, one)) for one in sites if isinstance(one, AttentionSite)
    ]
    for batch in batches:
        collector.model_mask = batch.get(original.signature.mask or "")
        with observed(watchers):
            if watchers:
                original.run(original.forward, batch)
    enough = [name for name, running in collector.running.items() if running.tokens >= MIN_TOKENS]
    return {name: collector.running.pop(name).moments() for name in enough}
