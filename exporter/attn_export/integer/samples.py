"""The calibration samples that fix the ranges."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from attn_export.data.samples import sample_bytes
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role, Signature

MAX_SAMPLES, MIN_SAMPLES, MAX_BYTES, MAX_EXTREMES = 512, 4, 64 << 20, 8
RESIZED_ONE_IN, LENGTH_SHARES = 6, (0.0, 1.0, 0.25, 0.5, 0.12, 0.75, 0.37, 1.0)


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
        for count, sample in enumerate(self._with_other_lengths(samples)):
            place = count if count < most else int(self.random.integers(count + 1))
            if place < most:
                self._drawn[place : place + 1] = [sample]
            for spec in signature.inputs:
                if not spec.limit and spec.role is not Role.MASK:
                    self._note(spec.name, sample)

    def _with_other_lengths(self, samples: Iterable[Arrays]) -> Iterator[Arrays]:
        for count, sample in enumerate(samples):
            padded = inputs.pad(self.signature, sample, self.signature.graphs[-1])
            yield inputs.without_padding(self.signature, padded)
            if count % RESIZED_ONE_IN == 0:
                yield from resized(self.signature, padded, LENGTH_SHARES[count // RESIZED_ONE_IN % 8])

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


def resized(signature: Signature, padded: Arrays, share: float) -> Iterator[Arrays]:
    """A copy with this share of real tokens, if the model takes ids or a mask. Data may lack padding."""
    specs = [one for one in signature.inputs if one.role in (Role.TOKENS, Role.MASK) and len(one.shape) == 2]
    changed = dict(padded)
    for spec in specs:
        (old,), row = padded[spec.name], np.zeros_like(padded[spec.name])
        kept = row[0, : max(round(share * len(old)), 1)]
        kept[:], changed[spec.name] = np.resize(old[old != 0], len(kept)), row
    if specs:
        yield inputs.without_padding(signature, changed)
