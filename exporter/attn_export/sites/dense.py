"""Dense, and EinsumDense where it is a plain matrix product."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from attn_export.model.keras_private import get_keras_mask
from attn_export.model.original import Tensor, array_of
from attn_export.model.scores import reshaped
from attn_export.model.tracing import Recording, Use
from attn_export.quantize.plan import Plan, Projection
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Observer, Read, Site, activate, real_rows, reason_to_skip


def _layout(layer: Any) -> tuple[int, tuple[int, ...]] | None:
    """How many trailing input axes an EinsumDense sums over, and the kernel order that puts them first."""
    match = re.fullmatch(r"((?:\.\.\.)?\w*?)(\w+),(\w+)->\1(\w+)", layer.equation.replace(" ", ""))
    if not match:
        return None
    inputs, (kernel, result) = match[1] + match[2], match.group(3, 4)
    summed = "".join(letter for letter in inputs if letter in kernel)
    lead = inputs.removesuffix(summed)
    made = (match[1] + result).removeprefix(lead)
    is_product = summed and sorted(summed + made) == sorted(kernel) and not set(lead) & set(kernel)
    if (
        not is_product
        or not (match[1] + result).startswith(lead)
        or not set(layer.bias_axes or "") <= set(made)
    ):
        return None
    return len(summed), tuple(map(kernel.index, summed + made))


@dataclass(frozen=True)
class DenseSite(Site):
    input_axes: int = 1
    kernel_order: tuple[int, ...] = (0, 1)

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        if isinstance(layer, keras.layers.Dense):
            return reason_to_skip(layer, keras.layers.Dense) or cls(path, layer)
        if not isinstance(layer, keras.layers.EinsumDense):
            return None
        layout = _layout(layer)
        site = cls(path, layer, *layout) if layout else "its equation is no plain matrix product"
        return reason_to_skip(layer, keras.layers.EinsumDense) or site

    def _flat(self, x: Tensor) -> Tensor:
        return reshaped(x, [*x.shape[: -self.input_axes], math.prod(x.shape[-self.input_axes :])])

    def reads(self, use: Use) -> Iterator[Read]:
        x = use.first_input
        tokens = math.prod(x.shape[: -self.input_axes])
        yield Read(self.path, x, tokens * math.prod(self.layer.kernel.shape), is_one_token=tokens == 1)

    def observe(self, observer: Observer, inputs: Tensor, training: Any = None) -> None:
        observer.add(self.path, real_rows(self._flat(inputs), get_keras_mask(inputs), observer.mask))

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        linear = Linear.of(
            np.transpose(array_of(self.layer.kernel), self.kernel_order), self.layer.bias, self.input_axes
        )
        return Plan({self.path: Projection.of(self.path, linear, seen)})

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor, training: Any = None) -> Tensor:
        projection = plan.projections[self.path]
        y = dialect.project(self._flat(inputs), projection)
        y = reshaped(
            y,
            [
                *y.shape[:-1],
                *(self.layer.kernel.shape[axis] for axis in self.kernel_order[self.input_axes :]),
            ],
        )
        return activate(self.layer, dialect, y, projection.weights)
