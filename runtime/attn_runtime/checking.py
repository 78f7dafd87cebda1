"""Replay a bundle's parity vectors on this device."""

from __future__ import annotations

import os
from dataclasses import dataclass

from attn_runtime import device, vectors
from attn_runtime.arrays import Arrays
from attn_runtime.model import Model, load
from attn_runtime.parity import Case, Parity, compare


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


def compare_with(model: Model, recorded: dict[str, list[Arrays]], role: str, actual: list[Arrays]) -> Parity:
    cases = list(map(Case, recorded[vectors.INPUT], recorded.get(role, [])))
    return compare(model.signature, model.task, cases, actual, model.variant.min_snr)


def check_model(model: Model) -> CheckResult:
    recorded, variant = vectors.read(model.bundle), model.variant
    actual = [model.run(feed) for feed in recorded[vectors.INPUT]]
    parity, drift = (compare_with(model, recorded, role, actual) for role in (vectors.ORIGINAL, variant.name))
    return CheckResult(
        passed=parity.passed,
        variant=variant.name,
        runtime=model.runtime,
        core=device.describe().core,
        min_snr=variant.min_snr,
        samples_origin=model.bundle.manifest.samples["origin"],
        parity=parity,
        drift_snr_db={name: measures.snr_db for name, measures in drift.outputs.items()},
    )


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
            model.bundle.read(name)
    return check_model(model)
