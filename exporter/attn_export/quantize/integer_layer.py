"""The integer-only computation, written once over the few operations that each format provides."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from attn_export.quantize.plan import Stored
from attn_runtime.arrays import Array


class Grid(NamedTuple):
    """real = (int8 - zero) * scale"""

    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float) -> Grid:
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32(max(high - low, 1e-12) / 255))
        return cls(scale, int(np.clip(round(-128 - low / scale), -128, 127)))


COARSE = Grid(1 / 256, -128)


def weight_grids(length: int) -> tuple[Grid, Grid]:
    """The grids of an attention weight's two parts: up to a knee, and above it.

    One int8 weight has a step of 1/256, which erases attention that is spread over many keys.
    """
    # onnxruntime 1.16's QLinearSoftmax overflows with more than about 148 steps for each key.
    knee = int(np.clip(math.ceil(448 / length), 16, 255))
    return Grid(knee / 256 / 255, -128), Grid(COARSE.scale, knee - 128)


@dataclass(frozen=True)
class IntegerLayer:
    heads: int
    causal: bool
    linears: dict[str, tuple[Stored, Array]]  # "q", "k", "v", "output" -> int8 kernel and float bias
    grids: dict[str, Grid]  # by tensor name


class Operations(Protocol):
    """Tensors are whatever the implementer likes. A `name` picks the grid of the result."""

    def linear(self, x: Any, kernel: Stored, bias: Array, name: str) -> Any: ...

    def rearrange(self, x: Any, before: list[int], order: list[int], after: list[int]) -> Any:
        """Reshape, transpose, and reshape again."""

    def matmul(self, left: Any, right: Any, name: str) -> Any: ...

    def softmax(self, scores: Any, fine: Grid) -> tuple[Any, Any]:
        """The weights on the fine grid, where large ones saturate, and on the COARSE grid."""

    def above_knee(self, coarse: Any, grid: Grid) -> Any:
        """Raise values to the zero point of `grid`, and read them on it: that subtracts the knee."""

    def add(self, left: Any, right: Any, name: str) -> Any: ...

    def fill(self, x: Any, keep: Array | list[int], level: int) -> Any:
        """Put the int8 `level` where `keep` is 0: a constant, or the mask input in this shape."""


def attention(ops: Operations, layer: IntegerLayer, x: Any, batch: int, length: int, masked: bool) -> Any:
    heads, (fine_grid, upper_grid) = layer.heads, weight_grids(length)

    def project(name: str, order: list[int]) -> Any:
        kernel, bias = layer.linears[name]
        split = [batch, length, heads, len(bias) // heads]
        return ops.rearrange(ops.linear(x, kernel, bias, name), split, order, [split[axis] for axis in order])

    def hide(tensor: Any) -> Any:
        tensor = ops.fill(tensor, [batch, 1, 1, length], -128) if masked else tensor
        return ops.fill(tensor, np.tri(length, dtype=bool)[None, None], -128) if layer.causal else tensor

    query, key, value = project("q", [0, 2, 1, 3]), project("k", [0, 2, 3, 1]), project("v", [0, 2, 1, 3])
    # The lowest int8 score is not minus infinity, so the weights are masked as well.
    fine, coarse = map(hide, ops.softmax(hide(ops.matmul(query, key, "scores")), fine_grid))
    parts = ops.matmul(fine, value, "fine"), ops.matmul(ops.above_knee(coarse, upper_grid), value, "coarse")
    width = len(layer.linears["v"][1])
    context = ops.rearrange(
        ops.add(*parts, "context"),
        [batch, heads, length, width // heads],
        [0, 2, 1, 3],
        [batch, length, width],
    )
    output = ops.linear(context, *layer.linears["output"], "output")
    return ops.fill(output, [batch, length, 1], layer.grids["output"].zero) if masked else output


def integer_bias(bias: Array, input_grid: Grid, kernel: Stored) -> Array:
    steps = np.rint(bias / (input_grid.scale * np.asarray(kernel.scales, np.float64)))
    return np.clip(steps, -(2**30), 2**30).astype(np.int32)
