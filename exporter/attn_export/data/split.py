"""Divide a stream of samples, so that parity is judged on ones that shaped nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from itertools import islice

import numpy as np

from attn_export.data.reading import Data
from attn_export.data.samples import samples_of
from attn_export.data.synthetic import synthetic_samples
from attn_export.original import Original
from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError

HOLD_OUT_ONE_IN, MIN_HELD_OUT, MAX_HELD_OUT, MAX_TUNING, SYNTHETIC = 5, 2, 64, 16, 16
HELD_OUT_BYTES = 32 << 20


class Split:
    """Read `calibration()` to its end; `held_out`, `tuning` and `notes` are then complete."""

    def __init__(self, data: Data | None, original: Original, seed: int) -> None:
        self._data, self._original, self._seed = data, original, seed
        self._capacity = int(np.clip(HELD_OUT_BYTES // sample_bytes(original), MIN_HELD_OUT, MAX_HELD_OUT))
        self.held_out: list[Arrays] = []
        self.tuning: list[Arrays] = []
        self.notes: list[str] = []
        self.calibrated = 0
        self.origin = "user" if data else "synthetic"

    def calibration(self) -> Iterator[Arrays]:
        for sample in self._not_held_out():
            self.calibrated += 1
            if len(self.tuning) < min(MAX_TUNING, self._capacity):
                self.tuning.append(sample)
            yield sample
        made_up = synthetic_samples(self._original, self._seed)
        wanted = max(min(SYNTHETIC, self._capacity), MIN_HELD_OUT * len(self._original.signature.lengths))
        if not self.held_out:
            self.held_out = list(islice(made_up, wanted))
        elif len(self.held_out) < MIN_HELD_OUT:
            self.held_out.append(next(made_up))
            self.origin = "user and synthetic"
        self.tuning = self.tuning or list(islice(made_up, wanted))

    def _not_held_out(self) -> Iterator[Arrays]:
        random, offered = np.random.default_rng(self._seed), 0
        for index, sample in enumerate(self._distinct()):
            if index >= MIN_HELD_OUT and index % HOLD_OUT_ONE_IN:
                yield sample
                continue
            # A reservoir, so that sorted data is checked from end to end. What leaves it calibrates.
            offered += 1
            self.held_out.append(sample)
            if len(self.held_out) > self._capacity:
                yield self.held_out.pop(min(int(random.integers(offered)), self._capacity))

    def _distinct(self) -> Iterator[Arrays]:
        """A repeated sample could otherwise land on both sides."""
        if self._data is None:
            return
        digests: set[bytes] = set()
        lowest, highest = np.inf, -np.inf
        for sample in samples_of(self._data, self._original, self.notes):
            digest = hashlib.sha256(b"".join(array.tobytes() for array in sample.values())).digest()[:12]
            if digest not in digests:
                digests.add(digest)
                first = next(iter(sample.values()))
                lowest, highest = min(lowest, first.min()), max(highest, first.max())
                yield sample
        if not lowest < highest:
            raise AttnError(
                f"{self._data.label} holds {'one constant value' if digests else 'no whole sample'}; "
                "expected typical inputs of the model. Give real data, or leave --calibration out."
            )


def sample_bytes(original: Original) -> int:
    signature = original.signature
    specs = (*signature.inputs, *signature.outputs)
    sizes = (
        [size if isinstance(size, int) else signature.lengths[-1] for size in spec.shape[1:]]
        for spec in specs
    )
    return sum(4 * int(np.prod(shape)) for shape in sizes)
