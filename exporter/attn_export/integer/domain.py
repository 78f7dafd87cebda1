"""The inputs that a file is made for: their grids, and copies of the data that are unlike it."""

from collections.abc import Callable, Mapping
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

# Ranges are also set on copies of the data: so many times as far from its mean, or shifted by this share.
LOUDER, SHIFT = 1.5, 0.2


@dataclass(frozen=True)
class Domain:
    samples: Samples
    limits: Mapping[str, tuple[float, float]]  # of the inputs that cannot go further, such as pixels
    open: tuple[str, ...]  # the other inputs of real values
    is_layer: bool

    @classmethod
    def of(cls, original: Original, samples: Samples) -> Domain:
        specs, settings = original.signature.inputs, original.task.preprocessor
        limits = {spec.name: (0.0, 255.0) for spec in specs if spec.dtype == "uint8"}
        if isinstance(settings, Images) and settings.low:
            limits[specs[0].name] = min(settings.low), max(settings.high)
        real = [spec.name for spec in specs if not spec.limit and spec.role is not Role.MASK]
        limits = {name: ends for name, ends in limits.items() if name in real}
        return cls(samples, limits, tuple(name for name in real if name not in limits), original.is_one_layer)

    def _changed(self, arrays: Arrays, change: Callable[[str, Array], Array]) -> Arrays:
        changed = dict(arrays)
        for name in (*self.limits, *self.open):
            ends = self.limits.get(name, (-np.inf, np.inf))
            changed[name] = np.clip(change(name, arrays[name]), *ends).astype(np.float32)
        return inputs.without_padding(self.samples.signature, changed)

    def louder(self, arrays: Arrays, factor: float) -> Arrays:
        return self._changed(arrays, lambda name, x: x + (factor - 1) * (x - self.samples.spread(name)[1]))

    def shifted(self, arrays: Arrays, share: float) -> Arrays:
        """Each sequence as a whole, by a share of the data's range; its channels together, or not."""

        def shift(name: str, x: Array) -> Array:
            signs = np.random.default_rng(0).choice([-1, 1], (len(x), *[1] * (x.ndim - 2), x.shape[-1]))
            signs[::2] = signs[::2, ..., :1]
            return x + share * signs * np.ptp(self.ends(name, 1), 0) / 2 if x.ndim > 2 else x

        return self._changed(arrays, shift)

    def flatter(self, arrays: Arrays, factor: float) -> Arrays:
        """Each sequence closer to its own mean; some about the data's mean, or 0, instead."""

        def flatten(name: str, x: Array) -> Array:
            own = x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)
            centre, (low, mean, high) = own.copy(), self.samples.spread(name)
            centre[1::3], centre[2::3] = mean, np.clip(0, low, high)
            return centre + factor * (x - own) if x.ndim > 2 else x

        return self._changed(arrays, flatten)

    def unlike(self, arrays: Arrays) -> Arrays:
        if self.is_layer:  # its int8 input has no steps to spare
            return self.louder(arrays, LOUDER)
        some = inputs.take_rows(arrays, slice(None, None, 2))
        return inputs.concatenate([self.louder(arrays, LOUDER), self.shifted(some, SHIFT)])

    def ends(self, name: str, factor: float) -> tuple[Array, Array]:
        low, mean, high = self.samples.spread(name)
        return mean + factor * (low - mean), mean + factor * (high - mean)

    def grid(self, name: str, bits: int) -> Grid:
        if name in self.limits:
            return Grid.covering(*self.limits[name], bits)
        low, high = self.ends(name, LOUDER * (HEADROOM if bits == 16 else 1))
        return Grid.covering(float(low.min()), float(high.max()), bits)


def forbid_refused_clipping(profile: Profile, x: Array) -> None:
    """A single layer's input may be clipped, but by much less than would make the runtime refuse the data."""
    rows = x.reshape(len(x), -1)
    for side, end in enumerate(profile.ends):
        for index, limit in enumerate(end * SHRINKS):
            lost = np.square(np.maximum((rows - limit) * (2 * side - 1), 0)).sum(1)
            if (lost > MAX_CLIPPED / 3 * np.square(rows).sum(1)).any():
                profile.clipping[side, index] = np.inf
