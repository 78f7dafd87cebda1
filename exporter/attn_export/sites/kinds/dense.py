"""Dense, and EinsumDense where it is a plain matrix product."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from attn_export.model.keras_private import get_keras_mask
from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording, Use
from attn_export.quantize.plan import Plan, Projection
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Observer, Read, Site, activate, objection, real_rows


def _summed_axes(layer: Any) -> int:
    """How many trailing input axes an EinsumDense sums over; 0 if it is no plain matrix product."""
    match = re.fullmatch(r"((?:\.\.\.)?\w*?)(\w+),\2(\w+)->\1\3", layer.equation.replace(" ", ""))
    return len(match[2]) if match and set(layer.bias_axes or "") <= set(match[3]) else 0


@dataclass(frozen=True)
class DenseSite(Site):
    input_axes: int = 1

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        if isinstance(layer, keras.layers.Dense):
            return objection(layer, keras.layers.Dense) or cls(path, layer)
        if not isinstance(layer, keras.layers.EinsumDense):
            return None
        axes = _summed_axes(layer)
        site = cls(path, layer, axes) if axes else "its equation is no plain matrix product"
        return objection(layer, keras.layers.EinsumDense) or site

    def _flat(self, x: Tensor) -> Tensor:
        return tf.reshape(x, [*x.shape[: -self.input_axes], -1])

    def reads(self, use: Use) -> Iterator[Read]:
        x = use.first_input
        yield Read(self.path, x, math.prod([*x.shape[: -self.input_axes], *self.layer.kernel.shape]))

    def observe(self, observer: Observer, inputs: Tensor, training: Any = None) -> None:
        observer.add(self.path, real_rows(self._flat(inputs), get_keras_mask(inputs), observer.mask))

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        linear = Linear.of(self.layer.kernel, self.layer.bias, self.input_axes)
        return Plan({self.path: Projection.of(self.path, linear, seen)})

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor, training: Any = None) -> Tensor:
        projection = plan.projections[self.path]
        y = dialect.project(self._flat(inputs), projection)
        y = tf.reshape(y, [*y.shape[:-1], *self.layer.kernel.shape[self.input_axes :]])
        return activate(self.layer, dialect, y, projection.weights)
