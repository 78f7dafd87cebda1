"""Find the fastest variant, interpreter and thread count that pass parity on this device."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from attn_runtime.bundle.folder import Bundle
from attn_runtime.commands.benchmark import Latency, Wait, time_model, time_steps, time_waits
from attn_runtime.device import system
from attn_runtime.interpreters import preferences, runtimes
from attn_runtime.model import Model
from attn_runtime.streams.names import STEP
from attn_runtime.verify.device_check import check_model


@dataclass(frozen=True)
class Trial:
    variant: str
    runtime: str
    threads: int
    snr_db: float
    p50_ms: float | None  # geometric mean over the waits, steps or lengths; None if it failed parity


@dataclass(frozen=True)
class TuneResult:
    trials: tuple[Trial, ...]
    winner: Trial | None


def _times(model: Model, seconds: float) -> Sequence[Wait | Latency]:
    if waits := time_waits(model, seconds)[0]:
        return waits
    if model.bundle.manifest.entry(STEP):  # whoever exports a stream waits for its steps
        return time_steps(model, seconds)[0]
    return time_model(model, seconds)


def _try(model: Model, seconds: float) -> Trial:
    result = check_model(model)
    p50 = geometric_mean(one.p50_ms for one in _times(model, seconds)) if result.passed else None
    return Trial(model.variant.name, model.runtime, model.threads, result.parity.worst_snr_db, p50)


def tune(bundle: str | os.PathLike[str], *, seconds: float = 0.5) -> TuneResult:
    """Time every candidate for about `seconds`. From then on `load` uses the winner on this device."""
    opened = Bundle.open(bundle)
    runtimes.choose(opened.manifest.variants[0].runtimes, None)
    trials = tuple(
        _try(Model(opened, variant, runtime, threads), seconds)
        for variant in opened.manifest.variants
        for runtime in filter(runtimes.is_installed, variant.runtimes)
        for threads in range(1, system.default_threads() + 1)
    )
    passing = [trial for trial in trials if trial.p50_ms is not None]
    winner = min(passing, key=lambda trial: trial.p50_ms or 0.0, default=None)
    if winner:
        preferences.remember(opened, preferences.Choice(winner.variant, winner.runtime, winner.threads))
    return TuneResult(trials, winner)
