"""Measure one output against the original's, in memory that grows only by a few numbers a sample."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Lengths, Role, Signature, TensorSpec

MAX_DB = 200.0  # stands for "identical", since JSON has no infinity
FEW_CHANNELS = 4
FEW_STEPS, MAX_FLOOR = 32, 1 / 64
STREAMED = "stream/"  # before an output's name: as a stream gives it
MIDWAY = "midway/"  # before an answer's name: as a stream gives it halfway through the sequence


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_DB
    return max(-MAX_DB, min(MAX_DB, 10 * math.log10(signal / noise))) if signal else -MAX_DB


def energy(array: Array) -> float:
    return float(np.square(array, dtype=np.float64).sum())


def kept_tokens(count: int, tokens: int) -> Array:
    return np.linspace(0, count - 1, tokens).astype(int)


def thin(array: Array, tokens: int) -> Array:
    """[samples, at most `tokens`, width]: evenly spread tokens of each sample."""
    flat = array.reshape(len(array), -1, array.shape[-1] if array.ndim > 1 else 1)
    return flat if flat.shape[1] <= tokens else flat[:, kept_tokens(flat.shape[1], tokens)]


def counterpart(expected: Arrays, name: str) -> Array:
    """A stream's output is held to the original's on the whole sequence."""
    return expected[name if name in expected else name.removeprefix(STREAMED)]


def real_values(signature: Signature, spec: TensorSpec, inputs: Arrays, shape: tuple[int, ...]) -> Array:
    """Which values of an output belong to real tokens, in its shape, but perhaps with a last axis of 1."""
    rows = (*shape[:-1], 1) if len(shape) > 1 else shape
    at, axis = next(iter(spec.length_axes.items()), (0, ""))
    mask = signature.mask_of(axis)
    if mask is None:
        return np.ones(rows, bool)
    real = np.expand_dims(inputs[mask] != 0, tuple(other for other in range(1, len(shape)) if other != at))
    return np.broadcast_to(real, shape if at == len(shape) - 1 else rows)


@dataclass(frozen=True)
class Aligned:
    """[samples, tokens, width], with zeros for padding."""

    wanted: Array
    got: Array
    real: Array
    heads: Array | None  # [tokens]: the head that each row of attention weights belongs to


def align(
    signature: Signature, spec: TensorSpec, inputs: Arrays, expected: Arrays, actual: Arrays
) -> Aligned:
    """Raises ValueError if the output cannot be compared at all. `expected` may have been thinned."""
    if spec.name not in actual:
        raise ValueError("is missing")
    got, wanted = actual[spec.name], counterpart(expected, spec.name)
    wanted = thin(wanted, wanted.size)
    if not np.isfinite(wanted).all():
        raise ValueError("holds NaN or infinity in the original")
    if not np.isfinite(got).all():
        raise ValueError("holds NaN or infinity")
    tokens = wanted.shape[1]
    if got.ndim != len(spec.shape) or thin(got, tokens).shape != wanted.shape:
        raise ValueError(f"has shape {list(got.shape)}; expected {spec.shape_text()}")
    real, heads = thin(real_values(signature, spec, inputs, got.shape), tokens), None
    if spec.role is Role.ATTENTION:
        heads = thin(np.arange(got.shape[1]).repeat(got.shape[2]).reshape(1, -1, 1), tokens).ravel()
    wanted, got = (np.where(real, array, 0).astype(np.float64) for array in (wanted, thin(got, tokens)))
    if spec.role is Role.LOGITS:  # an offset means nothing, and GPT-2's is a hundred
        wanted, got = (array - array.mean(-1, keepdims=True) for array in (wanted, got))
    return Aligned(wanted, got, real, heads)


def as_logarithms(pair: Aligned, role: Role, min_snr: float, is_half: bool, step: float) -> Aligned:
    """A classifier that is certain gives 0 and 1 whatever its error, which only logarithms still show.

    An integer output has a `step`, and cannot tell probabilities of a few steps apart.
    """
    sides, real = [pair.wanted, pair.got], pair.real
    floor: Any = max(1e-4 if is_half else 1e-30, min(FEW_STEPS * step, MAX_FLOOR))
    if role is Role.SIGMOID:  # as two classes
        sides = [np.concatenate([side, 1 - side], -1) for side in sides]
        real = np.broadcast_to(real, pair.got.shape).take(np.arange(sides[0].shape[-1]), -1, mode="wrap")
        # Near 1 float32 has steps of about 1e-7, and those alone must not miss the threshold.
        coarse = 1e-2 if is_half else min(1e-7 * 10 ** (min_snr / 20), 1e-2)
        floor = np.repeat([floor, max(floor, coarse)], pair.got.shape[-1])
    wanted, got = (np.where(real, np.log(np.maximum(side, floor)), 0) for side in sides)
    return Aligned(wanted, got, real, None)


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def divergences(wanted: Array, got: Array) -> Array:
    """The KL divergence, in nats, of each position's distribution from the wanted one. Both are logits."""
    wanted, got = _log_softmax(wanted), _log_softmax(got)
    return np.asarray((np.exp(wanted) * (wanted - got)).sum(-1))


class _Variation:
    """The energy of what changes from sample to sample."""

    def __init__(self, same_shape: bool) -> None:
        self._same_shape, self._rows, self.energy = same_shape, 0, 0.0
        self._mean: Array = np.zeros(0)

    def add(self, values: Array, real: Array) -> None:
        # Samples of different lengths cannot be compared, so one alone varies over its tokens.
        axis = 0 if self._same_shape or len(values) > 1 else 1
        mean = values.sum(axis, keepdims=True) / np.maximum(real.sum(axis, keepdims=True), 1)
        self.energy += energy((values - mean) * real)
        if self._same_shape:  # merge with the samples so far (Chan's update)
            before, rows = self._rows if mean.shape == self._mean.shape else 0, len(values)
            shift = mean - (self._mean if before else mean)
            self.energy += energy(shift) * before * rows / (before + rows)
            self._mean, self._rows = mean - shift * before / (before + rows), before + rows


class Tally:
    """Sums by sample. For integers and booleans, the signal counts values and the noise unequal ones."""

    def __init__(self, spec: TensorSpec, boundary: float | None = None) -> None:
        """An output of one score decides by its side of the `boundary`."""
        self.boundary = boundary
        self.spec, self.is_discrete = spec, np.dtype(spec.dtype).kind != "f"
        self.graphs: list[Lengths] = []
        self.cosines: list[float] = []  # of each sample's worst token
        self.divergences: list[Array] = []  # for logits: of each sample's positions
        self.max_error = 0.0
        self.decisions = self.same_decisions = 0
        self._signal: list[float] = []
        self._noise: list[float] = []
        self._is_narrow: list[bool] = []
        self._by_head: dict[int, Array] = {}
        self._variations = _Variation(not spec.length_axes), _Variation(not spec.length_axes)

    def add(self, graph: Lengths, pair: Aligned) -> None:
        wanted, got = pair.wanted, pair.got
        self.graphs += [graph] * len(wanted)
        error = got - wanted
        for variation, values in zip(self._variations, (wanted, error)):
            variation.add(values, pair.real)
        if self.is_discrete:
            self._add_discrete(pair)
            return
        if self.spec.role is Role.LOGITS:
            self.divergences += map(divergences, wanted, got)
        by_channel, by_token = np.square(wanted).sum(1), np.square(error).sum(2)
        self._signal += by_channel.sum(1).tolist()
        self._noise += by_token.sum(1).tolist()
        self._is_narrow += (by_channel.sum(1) ** 2 <= FEW_CHANNELS * np.square(by_channel).sum(1)).tolist()
        self.max_error = max(self.max_error, float(np.abs(error).max()))
        for head in () if pair.heads is None else np.unique(pair.heads).tolist():
            own = pair.heads == head
            sums = np.array([energy(wanted[:, own]), by_token[:, own].sum()])
            self._by_head[head] = self._by_head.get(head, 0) + sums

        norms = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(got, axis=-1)
        cosines = np.where(wanted.any(-1), (wanted * got).sum(-1) / np.maximum(norms, 1e-300), 1)
        self.cosines += cosines.min(1).tolist()
        chosen = [
            one.argmax(-1) if self.boundary is None else one[..., 0] > self.boundary for one in (wanted, got)
        ]
        same = (chosen[0] == chosen[1])[pair.real[..., 0]]
        self.decisions, self.same_decisions = self.decisions + same.size, self.same_decisions + same.sum()

    def _add_discrete(self, pair: Aligned) -> None:
        unequal = pair.wanted != pair.got
        if self.spec.role is Role.RANKING:  # near ties may swap, so the members count and not their order
            ordered = np.sort(np.concatenate([pair.wanted, pair.got], -1))
            shared = np.minimum((np.diff(ordered) == 0).sum(-1, keepdims=True), unequal.shape[-1])
            unequal = np.arange(unequal.shape[-1]) >= shared
        self._signal += np.broadcast_to(pair.real, unequal.shape).sum((1, 2)).tolist()
        self._noise += unequal.sum((1, 2)).tolist()

    @property
    def totals(self) -> tuple[float, float]:
        return sum(self._signal), sum(self._noise)

    def by_sample(self) -> tuple[Array, Array]:
        """Signal and noise. A few numbers can be near zero by chance, so they count as at least typical."""
        signal = np.array(self._signal, float)
        if not self.is_discrete:
            signal = np.where(self._is_narrow, np.maximum(signal, signal.mean()), signal)
        return signal, np.array(self._noise, float)

    def by_graph(self) -> dict[Lengths, tuple[float, float, int]]:
        """Signal, noise and the number of samples."""
        sums: dict[Lengths, Array] = {}
        for graph, signal, noise in zip(self.graphs, *self.by_sample()):
            sums[graph] = sums.get(graph, 0) + np.array([signal, noise, 1])
        return {
            graph: (float(signal), float(noise), int(count)) for graph, (signal, noise, count) in sums.items()
        }

    def by_head(self) -> dict[int, float]:
        return {head: decibels(*sums) for head, sums in self._by_head.items()}

    def variation_snr_db(self) -> float | None:
        """The SNR of what changes with the input; None if nothing does."""
        signal, noise = (variation.energy for variation in self._variations)
        return decibels(signal, noise) if signal > 1e-10 * self.totals[0] else None
