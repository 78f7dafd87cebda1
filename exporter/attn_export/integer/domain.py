"""The inputs that a file is made for: their grids, and how far beyond the data they may go."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from attn_export.integer.graph import Grid
from attn_export.integer.grids import HEADROOM
from attn_export.integer.samples import Samples
from attn_export.integer.sensitivity import SHRINKS, Profile
from attn_export.model.original import Original
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role
from attn_runtime.bundle.task import Images
from attn_runtime.interpreters.ranges import MAX_CLIPPED

LOUDER = 1.5  # ranges are also set on copies of the data that are this many times as far from its mean


@dataclass(frozen=True)
class Domain:
    samples: Samples
    limits: Mapping[str, tuple[float, float]]  # of the inputs that cannot go further, such as pixels
    open: tuple[str, ...]  # the other inputs of real values

    @classmethod
    def of(cls, original: Original, samples: Samples) -> Domain:
        specs, settings = original.signature.inputs, original.task.preprocessor
        limits = {spec.name: (0.0, 255.0) for spec in specs if spec.dtype == "uint8"}
        if isinstance(settings, Images) and settings.low:
            limits[specs[0].name] = min(settings.low), max(settings.high)
        real = [spec.name for spec in specs if not spec.limit and spec.role is not Role.MASK]
        limits = {name: ends for name, ends in limits.items() if name in real}
        return cls(samples, limits, tuple(name for name in real if name not in limits))

    def louder(self, arrays: Arrays, factor: float) -> Arrays:
        changed = dict(arrays)
        for name in (*self.limits, *self.open):
            mean = self.samples.spread(name)[1]
            ends = self.limits.get(name, (-np.inf, np.inf))
            changed[name] = np.clip(mean + factor * (arrays[name] - mean), *ends).astype(np.float32)
        return inputs.without_padding(self.samples.signature, changed)

    def unlike(self, arrays: Arrays) -> Arrays:
        return self.samples.other_lengths(self.louder(arrays, LOUDER))

    def _ends(self, name: str, factor: float) -> tuple[Array, Array]:
        low, mean, high = self.samples.spread(name)
        return mean + factor * (low - mean), mean + factor * (high - mean)

    def grid(self, name: str, bits: int) -> Grid:
        if name in self.limits:
            return Grid.covering(*self.limits[name], bits)
        low, high = self._ends(name, LOUDER * (HEADROOM if bits == 16 else 1))
        return Grid.covering(float(low.min()), float(high.max()), bits)

    def bounds(self, name: str, room: float, grid: Grid, gains: Array) -> tuple[list[float], list[float]]:
        """By channel. They are rounded outwards, so that they give no sample's value away."""
        if name in self.limits:
            return [self.limits[name][0]], [self.limits[name][1]]
        low, high = self._ends(name, room)
        # A channel that hardly moved in the data may move until it matters as much as the others do.
        effects = (high - low) * np.sqrt(gains)
        least = np.median(effects[effects > 0].tolist() or [0]) / np.sqrt(np.maximum(gains, 1e-30))
        spare = np.maximum(np.minimum(least, np.ptp(grid.span)) - (high - low), 0) / 2
        step = np.exp2(np.floor(np.log2(np.maximum(high - low + 2 * spare, 32 * grid.scale) / 32)))
        ends = np.floor((low - spare) / step) * step, np.ceil((high + spare) / step) * step
        lows, highs = np.clip(ends, *grid.span).tolist()
        return lows, highs


def forbid_refused_clipping(profile: Profile, x: Array) -> None:
    """A single layer's input may be clipped, but by much less than would make the runtime refuse the data."""
    rows = x.reshape(len(x), -1)
    for side, end in enumerate(profile.ends):
        for index, limit in enumerate(end * SHRINKS):
            lost = np.square(np.maximum((rows - limit) * (2 * side - 1), 0)).sum(1)
            if (lost > MAX_CLIPPED / 4 * np.square(rows).sum(1)).any():
                profile.clipping[side, index] = np.inf
