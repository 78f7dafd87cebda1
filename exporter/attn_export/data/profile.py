"""The rough level of some data: enough to make up inputs that a model finds ordinary, and no more.

Every figure is an average, rounded to about its own spread, so that no sample can be read from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role, Signature, TensorSpec

MIN_SAMPLES_BY_CHANNEL = 16  # with fewer, all channels share one level


def power_of_two_below(values: Array | float) -> Array:
    return np.asarray(np.exp2(np.floor(np.log2(np.maximum(values, 1e-30)))))


@dataclass(frozen=True)
class Level:
    """By channel, or one number for all."""

    mean: Array
    spread: Array
    is_signed: Array
    largest: float | None  # only for whole numbers, which may be indices

    def draw(self, shape: tuple[int, ...], random: np.random.Generator, amplitude: float) -> Array:
        values = self.mean + amplitude * self.spread * random.standard_normal(shape)
        values = np.where(self.is_signed, values, np.abs(values))
        return values if self.largest is None else np.minimum(np.rint(values), self.largest)


def _level(spec: TensorSpec, arrays: Sequence[Array]) -> Level:
    by_channel = len(arrays) >= MIN_SAMPLES_BY_CHANNEL and isinstance(spec.shape[-1], int)
    rows = np.concatenate([array.reshape(-1, array.shape[-1] if by_channel else 1) for array in arrays])
    mean, deviation = rows.mean(0, np.float64), rows.std(0, np.float64)
    # A channel that hardly varies must not give its value away either.
    spread = power_of_two_below(np.maximum(deviation, np.abs(mean) / np.where(deviation, 1024, 8)))
    largest = None
    if (rows == np.rint(rows.astype(np.float32))).all():
        step = max(float(power_of_two_below(abs(float(rows.max())))) / 8, 1)
        largest = float(rows.max()) // step * step
    return Level(np.rint(2 * mean / spread) * spread / 2, spread, rows.min(0) < 0, largest)


def profile_of(signature: Signature, samples: Sequence[Arrays]) -> dict[str, Level]:
    plain = (spec for spec in signature.inputs if not spec.limit and spec.role is not Role.MASK)
    return {spec.name: _level(spec, [sample[spec.name] for sample in samples]) for spec in plain}
