"""Replay a bundle's stored samples on this device."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle import vectors
from attn_runtime.device import system
from attn_runtime.model import Model, load
from attn_runtime.verify.answers import answers, judged_signature
from attn_runtime.verify.measures import kept_tokens, thin
from attn_runtime.verify.parity import Case, Parity, compare

KERNEL_SLACK_DB = 6.0  # other kernels round differently, but a sound one has under twice the host's error
Recorded = dict[str, list[Arrays]]


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    variant: str
    runtime: str
    core: str
    min_snr: float
    samples_origin: str
    parity: Parity  # against the original
    drift_snr_db: dict[str, float]  # against the same file on the exporting host; never a failure

    @classmethod
    def of(cls, model: Model, origin: str, parity: Parity, drift: dict[str, float]) -> CheckResult:
        variant, core = model.variant, system.describe().core
        return cls(parity.passed, variant.name, model.runtime, core, variant.min_snr, origin, parity, drift)


def compare_model(
    model: Model, pairs: Iterable[tuple[Case, Arrays]], allowances: dict[str, float] | None = None
) -> Parity:
    """`compare`, with the threshold and the arithmetic of the model's file."""
    variant = model.variant
    is_half = variant.recipe["half_arithmetic"]
    steps = {name: scale for name, (scale, _) in variant.quantization.items()}
    return compare(judged_signature(model), model.task, pairs, variant.min_snr, allowances, is_half, steps)


def compare_stored(
    model: Model,
    recorded: Recorded,
    role: str,
    actual: Sequence[Arrays],
    allowances: dict[str, float] | None = None,
) -> Parity:
    cases = map(Case, recorded[vectors.INPUT], recorded.get(role, []))
    return compare_model(model, zip(cases, actual), allowances or {})


def _allowances(host: Parity) -> dict[str, float]:
    """The export proved the file on held-out data. Here it only has to be about as good as on the host."""
    allowances = {}
    for key, margin in host.margins.items():
        rule = key.rpartition("/")[2]
        # Near ties may fall either way, and one of them can be all the error of certain probabilities.
        floor = {"top-1": math.inf, "probabilities": math.inf, "equal": KERNEL_SLACK_DB / 2}.get(rule, 0)
        allowances[key] = max(KERNEL_SLACK_DB - margin, floor)
    return allowances


def _unthinned(thinned: Arrays, like: Arrays) -> Arrays:
    """Put stored tokens back where they came from. The others are zeros, which no comparison reads."""
    outputs = {}
    for name, array in like.items():
        outputs[name] = np.zeros(array.shape, array.dtype)
        flat, stored = thin(outputs[name], array.size), thinned[name]
        if flat.shape[::2] == stored.shape[::2]:
            flat[:, kept_tokens(flat.shape[1], stored.shape[1])] = stored
    return outputs


def check_recorded(model: Model, recorded: Recorded) -> CheckResult:
    name, cases = model.variant.name, zip(recorded[vectors.INPUT], recorded[vectors.ORIGINAL])
    actual = [answers(model, *case) for case in cases]
    on_host = list(map(_unthinned, recorded.get(name, []), actual))
    host = compare_stored(model, recorded, vectors.ORIGINAL, on_host)
    parity = compare_stored(model, recorded, vectors.ORIGINAL, actual, _allowances(host))
    drift = {
        one: found.snr_db for one, found in compare_stored(model, recorded, name, actual).outputs.items()
    }
    return CheckResult.of(model, model.bundle.manifest.samples.stored, parity, drift)


def check_model(model: Model) -> CheckResult:
    return check_recorded(model, vectors.read(model.bundle))


def check(
    bundle: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    threads: int | None = None,
    variant: str | None = None,
) -> CheckResult:
    """Check every file's hash, then the results of the model that `load` would use."""
    model = load(bundle, runtime=runtime, threads=threads, variant=variant)
    for name in model.bundle.manifest.files:
        if name != model.variant.file:
            model.bundle.verify(name)
    return check_model(model)
