"""How close a model's outputs are to the original's, and whether that is close enough."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.inputs import row_count
from attn_runtime.manifest import Signature, Task, TensorSpec

MAX_DB = 200.0  # stands for "identical", since JSON has no infinity
MIN_VARIATION_DB = 3.0  # an output that ignores its input scores 0 dB or less
MIN_AGREEMENT, MIN_DECISIONS = 0.9, 20


@dataclass(frozen=True)
class Case:
    """Samples of one length with the original's outputs, which may be thinned by `thin`."""

    inputs: Arrays
    expected: Arrays


@dataclass(frozen=True)
class Measures:
    snr_db: float
    variation_snr_db: float | None  # SNR of what changes with the input; None if nothing does
    worst_cosine: float
    max_error: float


@dataclass(frozen=True)
class Parity:
    outputs: dict[str, Measures] = field(default_factory=dict)
    task: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    failures: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Parity:
        outputs = {name: Measures(**measures) for name, measures in fields["outputs"].items()}
        return cls(outputs, fields["task"], fields["samples"], tuple(fields["failures"]))

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def worst_snr_db(self) -> float:
        return min((measures.snr_db for measures in self.outputs.values()), default=-MAX_DB)


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_DB
    return max(-MAX_DB, min(MAX_DB, 10 * math.log10(signal / noise))) if signal else -MAX_DB


def energy(array: Array) -> float:
    return float(np.square(array, dtype=np.float64).sum())


def thin(array: Array, tokens: int) -> Array:
    """[samples, at most `tokens`, width]: evenly spread tokens of each sample."""
    flat = array.reshape(len(array), -1, array.shape[-1] if array.ndim > 1 else 1)
    count = flat.shape[1]
    return flat if count <= tokens else flat[:, np.linspace(0, count - 1, tokens).astype(int)]


def real_tokens(signature: Signature, spec: TensorSpec, inputs: Arrays, shape: tuple[int, ...]) -> Array:
    """Which rows of an output belong to real tokens, in the output's shape with a last axis of 1."""
    rows = (*shape[:-1], 1) if len(shape) > 1 else shape
    if not (signature.mask and spec.seq_axes) or spec.seq_axes[0] == len(shape) - 1:
        return np.ones(rows, bool)
    others = [axis for axis in range(1, len(shape)) if axis != spec.seq_axes[0]]
    return np.broadcast_to(np.expand_dims(inputs[signature.mask] != 0, others), rows)


class _Tally:
    """Running sums for one output."""

    def __init__(self) -> None:
        self.signal = self.noise = self.variation = self.variation_noise = self.max_error = 0.0
        self.cosines: list[Array] = []
        self.agreements: list[Array] = []

    def add(self, expected: Array, actual: Array, real: Array) -> None:
        # expected, actual: [samples, tokens, width]; real: [samples, tokens, 1]
        wanted = np.where(real, expected, 0).astype(np.float64)
        got = np.where(real, actual, 0).astype(np.float64)
        error = got - wanted
        self.signal += energy(wanted)
        self.noise += energy(error)
        self.max_error = max(self.max_error, float(np.abs(error).max()))

        axis = 0 if len(wanted) > 1 else 1  # across samples if there are several, else across tokens
        count = np.maximum(real.sum(axis, keepdims=True), 1)
        self.variation += energy((wanted - wanted.sum(axis, keepdims=True) / count) * real)
        self.variation_noise += energy((error - error.sum(axis, keepdims=True) / count) * real)

        norms = np.linalg.norm(wanted, axis=-1) * np.linalg.norm(got, axis=-1)
        cosine = (wanted * got).sum(-1) / np.maximum(norms, 1e-300)
        self.cosines.append(cosine[wanted.any(-1)])
        self.agreements.append((wanted.argmax(-1) == got.argmax(-1))[real[..., 0]])

    def measures(self) -> Measures:
        varies = self.variation > 1e-10 * self.signal
        return Measures(
            snr_db=decibels(self.signal, self.noise),
            variation_snr_db=decibels(self.variation, self.variation_noise) if varies else None,
            worst_cosine=float(np.concatenate(self.cosines).min(initial=1.0)),
            max_error=self.max_error,
        )


def _aligned(
    signature: Signature, spec: TensorSpec, case: Case, outputs: Arrays
) -> tuple[Array, Array, Array]:
    """The arguments of `_Tally.add`. Raises ValueError if the output cannot be compared at all."""
    if spec.name not in outputs:
        raise ValueError("is missing")
    got, expected = outputs[spec.name], case.expected[spec.name]
    if not np.isfinite(got).all():
        raise ValueError("holds NaN or infinity")
    expected = thin(expected, expected.size)
    if not np.isfinite(expected).all():
        raise ValueError("holds NaN or infinity in the original")
    tokens = expected.shape[1]
    if got.ndim != len(spec.shape) or thin(got, tokens).shape != expected.shape:
        raise ValueError(f"has shape {list(got.shape)}; expected {spec.shape_text()}")
    return expected, thin(got, tokens), thin(real_tokens(signature, spec, case.inputs, got.shape), tokens)


def compare(
    signature: Signature, task: Task, cases: Sequence[Case], actual: Sequence[Arrays], min_snr: float
) -> Parity:
    """Judge `actual[i]` against `cases[i]`, leaving padding out. Checking nothing is a failure."""
    return compare_stream(signature, task, zip(cases, actual) if len(cases) == len(actual) else (), min_snr)


def compare_stream(
    signature: Signature, task: Task, pairs: Iterable[tuple[Case, Arrays]], min_snr: float
) -> Parity:
    tallies = {spec: _Tally() for spec in signature.outputs}
    outputs, scores, failures, samples = {}, {}, [], 0
    for case, actual in pairs:
        samples += row_count(case.inputs)
        for spec, tally in list(tallies.items()):
            try:
                tally.add(*_aligned(signature, spec, case, actual))
            except ValueError as problem:
                failures.append(f"{spec.name} {problem}")
                del tallies[spec]
    if not samples:
        return Parity(failures=("there are no samples to compare",))
    for spec, tally in tallies.items():
        outputs[spec.name] = measures = tally.measures()
        if not measures.snr_db >= min_snr:
            failures.append(f"{spec.name} has an SNR of {measures.snr_db:.1f} dB, under {min_snr:g} dB")
        if measures.variation_snr_db is not None and measures.variation_snr_db < MIN_VARIATION_DB:
            failures.append(
                f"{spec.name} does not follow its input: variation SNR is "
                f"{measures.variation_snr_db:.1f} dB, under {MIN_VARIATION_DB:g} dB"
            )
        if spec.name == task.output and task.kind == "embedding":
            cosines = np.concatenate(tally.cosines)
            scores = {"mean_cosine": float(cosines.mean()), "min_cosine": float(cosines.min())}
        elif spec.name == task.output and task.kind == "classification" and spec.shape[-1] != 1:
            agreements = np.concatenate(tally.agreements)
            scores = {"top1_agreement": float(agreements.mean())}
            if len(agreements) >= MIN_DECISIONS and agreements.mean() < MIN_AGREEMENT:
                failures.append(f"top-1 agreement is {agreements.mean():.0%}, under {MIN_AGREEMENT:.0%}")
    if not failures and all(measures.variation_snr_db is None for measures in outputs.values()):
        failures.append("the original gives one result for every sample, so they prove nothing")
    return Parity(outputs, scores, samples, tuple(failures))
