"""What an export found, as data and as text."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from attn_export.bundle.coverage import Coverage, coverage_lines
from attn_export.firmware.needs import Firmware, firmware_rows
from attn_export.validation.score import MAX_DROP, Score, score_text
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import CHECKER_FILE
from attn_runtime.commands import display
from attn_runtime.errors import FAILED, AttnError
from attn_runtime.interpreters import runtimes
from attn_runtime.verify.parity import Parity


@dataclass(frozen=True)
class ModelResult:
    name: str
    file: str
    bytes: int
    runtimes: tuple[str, ...]
    min_snr: float
    parity: Parity
    sites: dict[str, str]  # site -> the type of its weights, read back from the file
    float_sites: tuple[str, ...]  # kept in float to reach `min_snr` or `max_drop`
    coverage: Coverage
    # For an integer-only file:
    room: float | None = None  # it passes on inputs this many times as far from their mean as the data
    noisiest: str | None = None  # the layer or the input whose rounding costs most
    firmware: Firmware | None = None  # of a TFLite file that passed
    score: Score | None = None  # on the validation data


@dataclass(frozen=True)
class Footprint:
    """Of a float32 file that was too large to build, only the size is known."""

    bytes: int
    memory_bytes: int | None = None  # estimated from the file, without the interpreter's own
    ms: float | None = None  # the median on this computer, with one thread
    timed: str | None = None  # what takes that long


@dataclass(frozen=True)
class ExportResult:
    passed: bool
    bundle: Path
    source: str
    samples_origin: str
    calibration_samples: int
    holds_samples: bool  # the bundle holds some of the user's
    takes_text: bool
    models: tuple[ModelResult, ...]  # the default first
    notes: tuple[str, ...]
    score: Score | None = None  # of the default file
    footprint: Footprint | None = None  # its own, if `timing` was asked for
    float_footprint: Footprint | None = None

    @property
    def parity(self) -> Parity:
        return self.models[0].parity


class ParityError(AttnError):
    """The converted model does not match the original. Nothing was published."""

    exit_status = FAILED

    def __init__(self, result: ExportResult) -> None:
        failures = "; ".join(failure for model in result.models for failure in model.parity.failures)
        ways = [] if result.samples_origin == "user" else ["give typical inputs with --calibration"]
        if "prove nothing" in failures:
            ways.append("check that the model has its trained weights")
        else:
            if noisiest := result.models[0].noisiest:
                failures += f". Most of the error is from {noisiest!r}"
            if any(model.name != "float32" for model in result.models):
                ways.append("choose a wider precision")
            only_drops = all(MAX_DROP in one for model in result.models for one in model.parity.failures)
            ways.append(
                f"{f'raise {MAX_DROP}' if only_drops else 'lower --min-snr'} if you can accept this error"
            )
        super().__init__(
            f"parity failed, so nothing was written: {failures}. To go on, {', or '.join(ways)}."
        )
        self.result = result


def size_text(count: int) -> str:
    return f"{count / 1e3:.3g} kB" if count < 999_500 else f"{count / 1e6:.2f} MB"


def sites_text(sites: dict[str, str]) -> str:
    counts = Counter(sites.values())
    if len(sites) <= 4:
        return (
            "; ".join(f"{kind}: {', '.join(one for one in sites if sites[one] == kind)}" for kind in counts)
            or "none"
        )
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


def _model_text(model: ModelResult, origin: str) -> str:
    lines = [
        f"{'PASS' if model.parity.passed else 'FAIL'}  {model.file}, {model.name}, "
        f"{size_text(model.bytes)}: "
        f"{model.parity.samples} held-out samples ({origin}), "
        f"{display.threshold_text(model.parity, model.min_snr)}",
        display.parity_text(model.parity),
    ]
    if model.score:
        lines.append(f"  {score_text(model.score)}")
    kinds = sorted({kind for kind in model.sites.values() if kind in ("int4", "int8")})
    if kinds:
        lines += [f"  {line}" for line in coverage_lines(model.coverage, " and ".join(kinds))]
    if model.float_sites:
        lines.append(f"  kept in float by the accuracy budget: {', '.join(model.float_sites)}")
    if model.room:
        reach = (
            f"{model.room:g} times as far from their mean as your data"
            if model.room > 1
            else "within your data's range only"
        )
        lines.append(f"  room in the ranges: for inputs {reach}")
    if model.firmware:
        lines += [f"  {label}: {text}" for label, text in firmware_rows(model.firmware)]
        if model.firmware.is_measured:
            lines.append("  checked on LiteRT, and on TFLite Micro's own kernels")
    return "\n".join(lines)


def _footprint_text(own: Footprint, other: Footprint | None) -> str:
    def text(one: Footprint) -> str:
        if one.ms is None or one.memory_bytes is None:
            return f"about {size_text(one.bytes)}; not built, so not timed"
        return f"{size_text(one.bytes)}, {one.ms:.3g} ms, about {size_text(one.memory_bytes)} of memory"

    line = f"This file:  {text(own)} (timed here: {own.timed}, on one core)"
    return line if other is None else f"{line}\nIn float32: {text(other)}"


def result_text(result: ExportResult) -> str:
    lines = [result.source, *(_model_text(model, result.samples_origin) for model in result.models)]
    if result.footprint:
        lines.append(_footprint_text(result.footprint, result.float_footprint))
    if result.calibration_samples:
        lines.append(f"Calibrated on {result.calibration_samples} other samples.")
    if result.passed and result.holds_samples:
        lines.append("The bundle holds a few of your samples, as --keep-samples asks.")
    lines += [f"Note: {note}" for note in result.notes]
    firmware = result.models[0].firmware
    if result.passed and firmware and not firmware.obstacles:
        path = shlex.quote(str(result.bundle))
        lines += [
            f"\nWrote {result.bundle}. To get a C header for firmware, or to put it on a Pi:",
            f"  attn-export header {path}",
            f"  attn-export deploy {path} USER@HOST",
        ]
    elif result.passed:
        name = shlex.quote(result.bundle.name)
        extras = Bundle.open(result.bundle).manifest.task.preprocessor.packages
        packages = " ".join([runtimes.pip_arguments(result.models[0].runtimes[0]), *extras])
        lines += [
            f"\nWrote {result.bundle}. To put it on a Pi, and check and time it there:",
            f"  attn-export deploy {shlex.quote(str(result.bundle))} USER@HOST",
            "Or copy that folder to the Pi, and there:",
            f"  python3 -m venv ~/attn && . ~/attn/bin/activate && pip install {packages}",
            f"  python3 {name}/{CHECKER_FILE}          # parity; `doctor` helps if the install fails",
            f"  python3 {name}/{CHECKER_FILE} {'tune' if result.models[1:] else 'bench'}",
        ]
    return "\n".join(lines)
