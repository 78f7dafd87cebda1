"""Conv1D and Conv2D: a projection with a window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import keras
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording
from attn_export.quantize.plan import Plan, Projection, Window
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Site, activate, objection


@dataclass(frozen=True)
class ConvolutionSite(Site):
    is_observed: ClassVar[bool] = False

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        stock = next(
            (one for one in (keras.layers.Conv1D, keras.layers.Conv2D) if isinstance(layer, one)), None
        )
        if stock is None:
            return None
        ordinary = layer.groups == 1 and layer.data_format == "channels_last" and layer.padding != "causal"
        if not ordinary or type(layer).convolution_op is not stock.convolution_op:
            return "it is grouped, causal or channels-first"
        return objection(layer, stock) or cls(path, layer)

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        layer = self.layer
        # Conv1D is Conv2D on one row.
        size, strides, dilation = (
            (1, *one)[-2:] for one in (layer.kernel_size, layer.strides, layer.dilation_rate)
        )
        linear = Linear.of(layer.kernel, layer.bias, len(layer.kernel.shape) - 1)
        window = Window(size, strides, dilation, layer.padding.upper())
        return Plan({self.path: replace(Projection.of(self.path, linear, seen), window=window)})

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        projection, is_1d = plan.projections[self.path], len(inputs.shape) == 3
        assert projection.window
        y = dialect.convolve(tf.expand_dims(inputs, 1) if is_1d else inputs, projection, projection.window)
        return activate(self.layer, dialect, tf.squeeze(y, 1) if is_1d else y, projection.weights)
