"""Conv1D and Conv2D: a projection with a window. Where windows do not overlap, it is a plain projection."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.keras_private import get_keras_mask
from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording, Use
from attn_export.quantize.plan import Plan, Projection, Window
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_export.sites.dialect import Dialect, windows_of
from attn_export.sites.site import Observer, Read, Site, activate, real_rows, reason_to_skip

_STOCK = (keras.layers.Conv1D, keras.layers.Conv2D)
MAX_OBSERVED = 4608  # values in a window; the covariance of more costs more memory than it is worth


@dataclass(frozen=True)
class ConvolutionSite(Site):
    window: Window
    is_tiled: bool  # its windows cover the input exactly once

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        stock = next((one for one in _STOCK if isinstance(layer, one)), None)
        if stock is None:
            return None
        ordinary = layer.groups == 1 and layer.data_format == "channels_last"
        if not ordinary or type(layer).convolution_op is not stock.convolution_op:
            return "it is grouped or channels-first"
        # Conv1D is Conv2D on one row.
        size, strides, dilation = (
            (1, *one)[-2:] for one in (layer.kernel_size, layer.strides, layer.dilation_rate)
        )
        window = Window(size, strides, dilation, "SAME" if layer.padding == "same" else "VALID")
        is_plain = size == strides and dilation == (1, 1) and (layer.padding != "causal" or size == (1, 1))
        # With other lengths a last window could be partly padding, so only single positions tile them all.
        sides = [(1, *use.first_input.shape[1:-1])[-2:] for use in recording.uses[path]]
        is_divisible = size == (1, 1) or (
            len(size) == len(layer.kernel_size) and not np.mod(sides, size).any()
        )
        return reason_to_skip(layer, stock) or cls(path, layer, window, is_plain and is_divisible)

    def masks_tokens(self, use: Use) -> bool | None:
        return True if self.layer.padding == "causal" else None

    def reads(self, use: Use) -> Iterator[Read]:
        work = math.prod([*use.result.shape[:-1], *self.layer.kernel.shape])
        is_pointwise = self.is_tiled and self.window.size == (1, 1)
        yield Read(self.path, use.first_input, work, is_pointwise, is_ordered=len(use.result.shape) == 3)

    def _image(self, x: Tensor) -> Tensor:
        if self.layer.padding == "causal":
            x = tf.pad(x, [(0, 0), ((self.window.size[1] - 1) * self.window.dilation[1], 0), (0, 0)])
        return tf.expand_dims(x, 1) if len(x.shape) == 3 else x

    def _tiles(self, x: Tensor) -> Tensor:
        if self.window.size == (1, 1):
            return x
        (batch, height, width, channels), (high, wide) = x.shape, self.window.size
        if height % high or width % wide:
            return windows_of(x, self.window)
        rows = tf.transpose(tf.reshape(x, [-1, high, width // wide, wide * channels]), [0, 2, 1, 3])
        return tf.reshape(rows, [batch, height // high, width // wide, -1])

    def observe(self, observer: Observer, inputs: Tensor) -> None:
        if self.is_tiled:
            observer.add(self.path, real_rows(self._tiles(inputs), get_keras_mask(inputs), observer.mask))
        elif math.prod(self.layer.kernel.shape[:-1]) <= MAX_OBSERVED:
            for row in self._image(inputs):  # one at a time, as windows are many times the input's size
                observer.add(self.path, real_rows(windows_of(row[None], self.window)))

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        linear = Linear.of(self.layer.kernel, self.layer.bias, len(self.layer.kernel.shape) - 1)
        window = None if self.is_tiled else self.window
        return Plan({self.path: replace(Projection.of(self.path, linear, seen), window=window)})

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        projection = plan.projections[self.path]
        if self.is_tiled:
            y = dialect.project(self._tiles(inputs), projection)
        else:
            y = dialect.convolve(self._image(inputs), projection, self.window)
            y = tf.squeeze(y, 1) if len(inputs.shape) == 3 else y
        return activate(self.layer, dialect, y, projection.weights)
