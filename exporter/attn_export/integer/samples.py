"""The calibration samples that fix the ranges, and copies of them that are unlike the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from attn_export.data.samples import sample_bytes
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role, Signature

MAX_SAMPLES, MIN_SAMPLES, MAX_BYTES, MAX_EXTREMES = 512, 4, 64 << 20, 8


@dataclass
class _Channels:
    """Of one input's last axis, over all the data."""

    total: Array
    count: int
    ends: Array  # [2, channels]: minus the lowest value, and the highest
    holders: Array  # likewise, the samples that have them


@dataclass
class Samples:
    """A random few of any number of samples, and those that reach the furthest, in flat memory."""

    signature: Signature
    random: np.random.Generator
    _drawn: list[Arrays] = field(default_factory=list)
    _channels: dict[str, _Channels] = field(default_factory=dict)

    def add(self, samples: Iterable[Arrays]) -> None:
        signature = self.signature
        most = int(np.clip(MAX_BYTES // sample_bytes(signature), MIN_SAMPLES, MAX_SAMPLES))
        for count, sample in enumerate(samples):
            padded = inputs.pad(signature, sample, signature.graphs[-1])
            real = inputs.without_padding(signature, padded)
            place = count if count < most else int(self.random.integers(count + 1))
            if place < most:
                self._drawn[place : place + 1] = [real]
            for spec in signature.inputs:
                if not spec.limit and spec.role is not Role.MASK:
                    self._note(spec.name, real)

    def _note(self, name: str, sample: Arrays) -> None:
        rows = inputs.by_channel(sample[name]).astype(np.float64)
        ends = np.stack([-rows.min(0), rows.max(0)])
        seen = self._channels.setdefault(
            name, _Channels(0 * ends[0], 0, ends - 1, np.empty(ends.shape, object))
        )
        seen.total, seen.count = seen.total + rows.mean(0), seen.count + 1
        seen.holders[ends > seen.ends], seen.ends = sample, np.maximum(ends, seen.ends)

    @cached_property
    def kept(self) -> Arrays:
        """Padded, and in a random order."""
        return inputs.concatenate([self._drawn[index] for index in self.random.permutation(len(self._drawn))])

    @cached_property
    def extremes(self) -> Arrays:
        """The samples that reach furthest in the most channels."""
        holders = [one for seen in self._channels.values() for one in seen.holders.ravel()]
        by_id = {id(one): one for one in holders}
        chosen = [by_id[one] for one, _ in Counter(map(id, holders)).most_common(MAX_EXTREMES)]
        return inputs.concatenate(chosen) if chosen else {}

    def spread(self, name: str) -> tuple[Array, Array, Array]:
        """By channel: the lowest value, the mean and the highest."""
        seen = self._channels[name]
        return -seen.ends[0], seen.total / seen.count, seen.ends[1]

    def other_lengths(self, arrays: Arrays) -> Arrays:
        """With padding that starts anywhere, or nowhere, if the model takes any."""
        changed = dict(arrays)
        lengths = self.random.random(inputs.row_count(arrays)) ** 2 * 1.3
        for spec in self.signature.inputs:
            if spec.role in (Role.TOKENS, Role.MASK) and len(spec.shape) == 2 and not arrays[spec.name].all():
                changed[spec.name] = rows = np.zeros_like(arrays[spec.name])
                for row, old, share in zip(rows, arrays[spec.name], lengths, strict=True):
                    kept = row[: 1 + int(share * len(row))]
                    kept[:] = np.resize(old[old != 0], len(kept))
        return changed
