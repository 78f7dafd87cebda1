"""Choose the integer layer's weights, and the range of each tensor, by simulating it in NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attn_export.planning.passes.balance_heads import balance_heads
from attn_export.planning.passes.centre import centred_on
from attn_export.planning.passes.move_biases import move_biases
from attn_export.planning.planner import make_plan
from attn_export.planning.recipe import Recipe
from attn_export.quantize.integer_layer import COARSE, Grid, IntegerLayer, attention
from attn_export.quantize.plan import Plan, Projection, Stored
from attn_export.quantize.rounding import round_kernel
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.errors import AttnError
from attn_runtime.interpreters.ranges import MAX_CLIPPED
from attn_runtime.verify.measures import energy

SEARCH_TOKENS = 1024
_SHRINKS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
_SYMMETRIC = ("k", "v")  # XNNPACK multiplies two int8 tensors only if the second has a zero point of 0


class _Tensor(NamedTuple):
    values: Array
    grid: Grid | None


class _Simulation:
    """Operations in float. A tensor that has no grid yet is left exact, and its range is noted."""

    def __init__(self, grids: Mapping[str, Grid], mask: Array | None) -> None:
        self.grids, self.mask = grids, mask
        self.ranges: dict[str, tuple[float, float]] = {}

    def named(self, values: Array, name: str) -> _Tensor:
        if name not in self.grids:
            self.ranges[name] = float(values.min()), float(values.max())
        return _on_grid(values, self.grids.get(name))

    def linear(self, x: _Tensor, kernel: Stored, bias: Array, name: str) -> _Tensor:
        return self.named(np.tensordot(x.values, kernel.dequantized(), 1) + bias, name)

    def rearrange(self, x: _Tensor, before: list[int], order: list[int], after: list[int]) -> _Tensor:
        return _Tensor(np.ascontiguousarray(x.values.reshape(before).transpose(order)).reshape(after), x.grid)

    def matmul(self, left: _Tensor, right: _Tensor, name: str) -> _Tensor:
        return self.named(left.values @ right.values, name)

    def softmax(self, scores: _Tensor, fine: Grid) -> tuple[_Tensor, _Tensor]:
        weights = np.exp(scores.values - scores.values.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return _on_grid(weights, fine), _on_grid(weights, COARSE)

    def above_knee(self, coarse: _Tensor, grid: Grid) -> _Tensor:
        return _Tensor(np.maximum(coarse.values - (grid.zero - COARSE.zero) * COARSE.scale, 0), grid)

    def add(self, left: _Tensor, right: _Tensor, name: str) -> _Tensor:
        return self.named(left.values + right.values, name)

    def fill(self, x: _Tensor, keep: Array | list[int], level: int) -> _Tensor:
        kept = np.reshape(np.asarray(self.mask), keep) if isinstance(keep, list) else keep
        filler = (level - x.grid.zero) * x.grid.scale if x.grid else -1e30 if level == -128 else 0
        return _Tensor(np.where(kept, x.values, np.float32(filler)), x.grid)


def _on_grid(values: Array, grid: Grid | None) -> _Tensor:
    if grid is None:
        return _Tensor(values, None)
    return _Tensor(
        np.clip(np.rint(values / grid.scale), -128 - grid.zero, 127 - grid.zero) * grid.scale, grid
    )


def _grid(name: str, low: float, high: float) -> Grid:
    if name in _SYMMETRIC:
        return Grid(Grid.covering(0, 2 * max(high, -low)).scale, 0)
    return Grid.covering(low, high)


def _linear(projection: Projection, recipe: Recipe) -> tuple[Stored, Array]:
    moments = projection.moments
    kernel = round_kernel(projection.weights, moments.covariance, 8, recipe.limit_pairs)
    # A column of zeros has a tiny scale, in whose steps its bias would not fit in 32 bits.
    scales = np.where(kernel.values.any(0), np.asarray(kernel.scales), np.max(np.asarray(kernel.scales)))
    kernel = replace(kernel, scales=scales)
    return kernel, projection.bias - (
        0 if projection.centre is None else projection.centre @ kernel.dequantized()
    )


def _without_mean(plan: Plan, recipe: Recipe) -> Plan:
    """Move the input's mean into the bias. That is always safe here, as fixed ranges bound the input."""
    (heads,) = plan.attention.values()
    inputs = {name: plan.projections[name] for name in heads.inputs.values()}
    return plan.updated({name: centred_on(one, one.moments.mean) for name, one in inputs.items()})


def plan_layer(draft: Plan, causal: bool, recipe: Recipe, samples: Sequence[Arrays]) -> IntegerLayer:
    if not all(projection.moments.is_measured for projection in draft.projections.values()):
        raise AttnError("--integer-only needs more calibration data than this. Give a few dozen samples.")
    plan = make_plan(draft, recipe, (_without_mean, move_biases, balance_heads))
    (heads,) = plan.attention.values()
    linears = {
        letter: _linear(plan.projections[name].columns(columns), recipe)
        for letter, name, columns in heads.places()
    }
    linears["output"] = _linear(plan.projections[heads.output], recipe)
    layer = IntegerLayer(heads.count, causal, linears, {})

    def simulate(grids: dict[str, Grid], feed: Arrays) -> tuple[Array, dict[str, tuple[float, float]]]:
        ops, x, mask = _Simulation(grids, feed.get("mask")), feed["x"], feed.get("mask")
        x = x if mask is None else np.where(mask[..., None], x, 0)
        planned = replace(layer, grids={"output": Grid(1, 0)} | grids)
        return attention(
            ops, planned, ops.named(x, "x"), len(x), x.shape[1], mask is not None
        ).values, ops.ranges

    seen_ranges = [simulate({}, sample)[1] for sample in samples]
    ranges = {
        name: (min(one[name][0] for one in seen_ranges), max(one[name][1] for one in seen_ranges))
        for name in seen_ranges[0]
    }
    if layer.causal or "mask" in samples[0]:  # hidden keys take the lowest score, which must weigh nothing
        ranges["scores"] = ranges["scores"][0] - np.log(16 * samples[0]["x"].shape[1]), ranges["scores"][1]
    feed = inputs.concatenate(list(samples[: max(SEARCH_TOKENS // samples[0]["x"].shape[1], 1)]))
    exact = simulate({}, feed)[0]

    def error(name: str, span: tuple[float, float]) -> float:
        if name == "x" and any(
            energy(x - np.clip(x, *span)) > MAX_CLIPPED / 3 * energy(x) for x in feed["x"]
        ):
            return np.inf  # the runtime refuses inputs that it would have to clip much more than this
        return energy(simulate({name: _grid(name, *span)}, feed)[0] - exact)

    # Clipping a few extremes buys finer steps for the rest. Each end moves in while the output gains.
    for name in ranges:
        full, least = ranges[name], error(name, ranges[name])
        for ends in [(0, 1)] if name in _SYMMETRIC else [(0,), (1,)]:
            for shrink in _SHRINKS:
                low, high = (full[end] * shrink if end in ends else ranges[name][end] for end in (0, 1))
                if (found := error(name, (low, high))) >= least:
                    break
                ranges[name], least = (low, high), found
    return replace(layer, grids={name: _grid(name, *span) for name, span in ranges.items()})
