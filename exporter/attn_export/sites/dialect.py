"""How planned operations are decomposed. This class is plain TensorFlow; each format overrides parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow as tf

from attn_export.model import scores
from attn_export.model.original import Tensor
from attn_export.quantize import spill
from attn_export.quantize.matrices import rotation, slabs
from attn_export.quantize.plan import Norm, Projection, Stored, Window
from attn_runtime.arrays import Array

MAX_UNROLLED_STEPS = 256
MAX_UNROLLED_WEIGHTS = 16 << 20  # an interpreter packs the recurrent kernel again for every unrolled step

# (a dialect, the output and the states so far, this step's inputs) -> the output and the states
Step = Callable[["Dialect", Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Operand:
    """One input of an attention layer, and the projection that makes one or more of Q, K and V from it."""

    x: Tensor
    projection: Projection
    widths: tuple[int, ...]
    keep: Tensor | None = None  # [batch, seq, 1]; the tokens with 0 are read as zeros


def windows_of(x: Tensor, window: Window) -> Tensor:
    """[batch, height, width, channels] -> what each output position sees, in the kernel's order."""
    margins = window.margins(x.shape)
    x = tf.pad(x, [(0, 0), *margins, (0, 0)]) if np.any(margins) else x
    for axis in (2, 1):
        size, step, gap = (one[axis - 1] for one in (window.size, window.strides, window.dilation))
        reach = x.shape[axis] - (size - 1) * gap
        taps = [
            x[(slice(None),) * axis + (slice(tap * gap, tap * gap + reach, step),)] for tap in range(size)
        ]
        x = tf.concat(taps, -1) if size > 1 else taps[0]
    return x


def _mixed(x: Tensor, matrix: Array) -> Tensor:
    """Each block of channels, times a square matrix."""
    return scores.reshaped(tf.matmul(tf.reshape(x, [-1, len(matrix)]), matrix.astype(np.float32)), x.shape)


class Dialect:
    """Computes in float what the integer kernels compute, to predict their error."""

    padding_score, future_score = scores.PADDING_SCORE, scores.FUTURE_SCORE  # what masks add to scores
    native: frozenset[str] = frozenset()  # operators that the format has, which need no decomposition

    def project(self, x: Tensor, projection: Projection, keep: Tensor | None = None) -> Tensor:
        x = self.condition(x, projection, keep)
        y, remainder = self.multiply(x, projection), projection.weights.remainder
        if not remainder:
            return y
        count = remainder.values.shape[1]
        more = self.multiply(x, replace(projection, weights=remainder, bias=np.zeros(count, np.float32)))
        return y + tf.pad(more, [(0, 0)] * (len(x.shape) - 1) + [(0, y.shape[-1] - count)])

    def condition(self, x: Tensor, projection: Projection, keep: Tensor | None) -> Tensor:
        """Centre, smooth and rotate."""
        if keep is not None:
            x *= keep
        if projection.centre is not None and not projection.is_folded:
            x -= projection.centre
        if projection.gain is not None and not projection.is_folded:
            x *= projection.gain
        block, width = projection.rotation, len(projection.weights.values)
        if block == 1:
            return x
        if width > x.shape[-1]:
            x = tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, width - x.shape[-1])])
        return _mixed(x, rotation(block))

    def multiply(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.weights.scales is not None:
            axes = list(range(1, len(x.shape))) if projection.one_scale else -1
            high = tf.maximum(tf.reduce_max(x, axes, keepdims=True), 0)
            low = tf.minimum(tf.reduce_min(x, axes, keepdims=True), 0)
            step = tf.maximum((high - low) / 255, 1e-30)
            x = tf.round(x / step) * step
        parts = [
            tf.tensordot(x, projection.weights.columns(part).dequantized(), 1)
            for part in slabs(projection.kernel)
        ]
        spill.release()
        return (tf.concat(parts, -1) if parts[1:] else parts[0]) + projection.bias

    def attend(
        self, operands: Sequence[Operand], layout: scores.HeadLayout, mask: scores.Mask, whole: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The joined context, the weights if `whole`, and V with its heads split."""
        query, key, value = layout.split(
            (self.project(one.x, one.projection, one.keep), one.widths) for one in operands
        )
        return *scores.attend(query, key, value, mask, whole), value

    def mean_value(self, value: Tensor) -> Tensor:
        """[batch, heads, depth]: what a query gets that weighs all keys equally."""
        return tf.reduce_mean(value, 2)

    def sees_any_key(self, mask: scores.Mask, queries: int, keys: int) -> Tensor | None:
        return mask.sees_any_key(queries, keys)

    def recur(
        self, step: Step, by_step: Sequence[Tensor], start: Sequence[Tensor], weights: int
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """[steps, batch, ...] in; the outputs [batch, steps, units] and the last step's result out."""
        steps, batch = by_step[0].shape[:2]
        if steps > MAX_UNROLLED_STEPS or steps * weights > MAX_UNROLLED_WEIGHTS:
            scanned = tf.scan(partial(step, self), by_step, list(start))
            return tf.transpose(scanned[0], [1, 0, 2]), [one[-1] for one in scanned]
        # With the axes of a convolution, a step needs no reshape around its product.
        last, each = [tf.reshape(one, [batch, 1, 1, -1]) for one in start], []
        pieces = (tf.split(tf.reshape(one, [steps * batch, 1, 1, -1]), steps) for one in by_step)
        for now in zip(*pieces, strict=True):
            last = step(self, last, now)
            each.append(last[0])
        return tf.reshape(tf.concat(each, 1), [batch, steps, -1]), [
            tf.reshape(one, [batch, -1]) for one in last
        ]

    def select_tokens(self, x: Tensor, places: Tensor, axis: int) -> Tensor:
        """Every later product reads only these."""
        return tf.gather(x, places, axis=axis)

    def constant(self, site: str, values: Array) -> Tensor:
        return tf.constant(values)

    def look_up(self, ids: Tensor, table: Stored) -> Tensor:
        """Rows of a table stored as [width, rows]. Per-row EMBEDDING_LOOKUP is wrong on tflite-runtime."""
        if tf.is_symbolic_tensor(ids):
            rows = tf.gather(self.constant(table.site, table.values.T), ids)
        else:  # TensorFlow would copy the whole table
            rows = tf.constant(table.values.T[np.asarray(ids)])
        if table.scales is not None:
            rows = tf.cast(rows, tf.float32) * self._scales_of(ids, table.scales, len(table.values))
        return rows if table.mixing is None else _mixed(rows, table.mixing)

    @staticmethod
    def _scales_of(ids: Tensor, scales: Array, width: int) -> Tensor:
        if scales.ndim == 1:
            return tf.gather(scales[:, None], ids)
        return tf.gather(tf.gather(scales.T, ids), np.arange(width) * len(scales) // width, axis=-1)

    def look_up_tied(self, ids: Tensor, projection: Projection, width: int) -> Tensor:
        """Rows of a table that is also a projection, and is stored as that was conditioned."""
        rows, block = self.look_up_columns(ids, projection), projection.rotation
        if remainder := projection.weights.remainder:
            rows += self.look_up(tf.minimum(ids, remainder.values.shape[1] - 1), remainder)
        if block > 1:
            rows = _mixed(rows, rotation(block).T)
            rows = rows[..., :width] if rows.shape[-1] > width else rows
        return rows if projection.gain is None else rows * projection.gain

    def look_up_columns(self, ids: Tensor, projection: Projection) -> Tensor:
        """Both uses must be one array in the file."""
        return self.look_up(ids, projection.weights)

    def convolve(self, x: Tensor, projection: Projection, window: Window) -> Tensor:
        """NHWC. Integer weights multiply each window as a token."""
        stored = projection.weights
        if stored.scales is not None:
            return self.multiply(windows_of(x, window), projection)
        kernel = self.constant(stored.site, stored.values.reshape(*window.size, -1, stored.values.shape[1]))
        y = tf.nn.conv2d(
            x, tf.cast(kernel, tf.float32), window.strides, window.padding, dilations=window.dilation
        )
        return y + projection.bias

    def normalize(self, x: Tensor, norm: Norm, epsilon: float) -> Tensor:
        centred = x - tf.reduce_mean(x, -1, keepdims=True) if norm.centres else x
        variance = tf.reduce_mean(centred * centred, -1, keepdims=True)
        scaled = centred * tf.math.rsqrt(variance + epsilon) * norm.gamma
        return scaled + norm.beta if norm.beta.any() else scaled

    def gelu(self, x: Tensor, is_tanh: bool, exact: bool) -> Tensor:
        """Unless `exact`, a format may use a faster form."""
        return tf.nn.gelu(x, approximate=is_tanh)
