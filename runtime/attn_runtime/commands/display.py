"""Results as text for a terminal."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attn_runtime.commands.benchmark import BenchResult, Latency, Wait
    from attn_runtime.commands.doctor import Diagnosis
    from attn_runtime.commands.tuner import TuneResult
    from attn_runtime.verify.device_check import CheckResult
    from attn_runtime.verify.parity import Parity


def show(result: Any, as_text: Callable[[Any], str], as_json: bool) -> None:
    print(json.dumps(asdict(result), indent=1, default=str) if as_json else as_text(result))


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def progress_text(done: int, total: int | None, width: int = 30) -> str:
    return f"[{'#' * (width * done // total):<{width}}] {done}/{total}" if total else f"{done} done"


def db(value: float | None) -> str:
    return "-" if value is None else "identical" if value >= 200 else f"{value:.1f} dB"


def parity_text(parity: Parity, drift: dict[str, float] | None = None) -> str:
    heading = ["output", "SNR", "worst sample", "variation SNR", "worst cosine", "largest error"]
    rows = [[*heading, "drift from host"]] + [
        [
            f"{name} (log)" if measures.is_logarithmic else name,
            *map(db, (measures.snr_db, measures.worst_sample_db, measures.variation_snr_db)),
            f"{measures.worst_cosine:.6f}",
            f"{measures.max_error:.3g}",
            db((drift or {}).get(name)),
        ]
        for name, measures in parity.outputs.items()
    ]
    lines = [table(row if drift else row[:-1] for row in rows)] if parity.outputs else []
    lines += [f"  {name}: {share:.1%} equal to the original's" for name, share in parity.agreement.items()]
    for name, value in parity.task.items():
        is_share = name.endswith("_agreement") and parity.decisions
        shown = f"{value * parity.decisions:.0f} of {parity.decisions}" if is_share else f"{value:.6g}"
        lines.append(f"  {name.replace('_', ' ').replace('top1', 'top-1')}: {shown}")
    lines += [f"  failed: {failure}" for failure in parity.failures]
    return "\n".join(lines)


def threshold_text(parity: Parity, min_snr: float) -> str:
    from attn_runtime.verify.parity import divergence_limit  # it needs numpy, which `doctor` may not have

    meaning = (
        f" (a KL divergence of {divergence_limit(min_snr):.2g})" if "kl_divergence" in parity.task else ""
    )
    return f"threshold {min_snr:g} dB{meaning}"


def check_text(result: CheckResult) -> str:
    return (
        f"{'PASS' if result.passed else 'FAIL'}  {result.variant} on {result.runtime}, {result.core}: "
        f"{result.parity.samples} samples ({result.samples_origin}), "
        f"{threshold_text(result.parity, result.min_snr)}\n" + parity_text(result.parity, result.drift_snr_db)
    )


def _time_table(heading: str, times: Iterable[tuple[object, Latency | Wait]]) -> str:
    rows = [
        [name or "-", one.runs, *(f"{ms:.3f}" for ms in (one.p50_ms, one.p90_ms, one.p99_ms))]
        for name, one in times
    ]
    return table([[heading, "runs", "p50 ms", "p90 ms", "p99 ms"], *rows]) + "\n"


def bench_text(result: BenchResult) -> str:
    rate, tables = result.prompt_per_second, ""
    if result.waits:
        tables += _time_table("what you wait for", ((one.what, one) for one in result.waits))
        if result.tokens_per_second:
            tables += f"  {result.tokens_per_second:.1f} tokens a second\n"
        tables += "The model alone:\n"
    if result.untimed:
        tables += f"Only the model is timed, and not its task: {result.untimed}\n"
    if result.steps or not rate:
        tables += _time_table("length", ((one.length, one) for one in result.latencies))
    if rate:
        tables += _time_table(
            "one step after", ((one.length, one) for one in result.steps or result.latencies)
        )
        tables += f"  {rate:.0f} positions a second when they come together, as in a prompt\n"
    return (
        f"{result.variant} on {result.runtime}, {result.core}, {result.threads} thread(s), "
        f"batch {result.batch}\n"
        f"{tables}  load {result.load_ms:.0f} ms, peak memory {result.peak_memory_mb:.0f} MB"
        + ("\n  Emulated: these times say nothing about a real board." if result.emulated else "")
    )


def tune_text(result: TuneResult) -> str:
    rows = [["variant", "runtime", "threads", "SNR", "p50 ms"]] + [
        [
            one.variant,
            one.runtime,
            str(one.threads),
            db(one.snr_db),
            f"{one.p50_ms:.3f}" if one.p50_ms else "FAIL",
        ]
        for one in result.trials
    ]
    best = result.winner
    if best is None:
        return f"{table(rows)}\nFAIL  no variant passes parity on this device"
    choice = f"{best.variant} on {best.runtime} with {best.threads} thread(s)"
    return f"{table(rows)}\nThis device now loads {choice}."


def doctor_text(diagnosis: Diagnosis) -> str:
    here = diagnosis.device
    rows = [
        ("board", here.board),
        ("core", f"{here.core}, {'with' if here.dot_product else 'no'} int8 dot product"),
        ("system", f"{here.machine} kernel, glibc {here.glibc}"),
        ("python", f"{here.python}, {here.pointer_bits}-bit"),
        ("numpy", diagnosis.numpy or "not installed"),
        *(
            (one.runtime, ": ".join(filter(None, (one.version, one.status))))
            for one in diagnosis.interpreters
        ),
    ]
    fixes = [f"For {one.runtime}:\n  {one.fix}" for one in diagnosis.interpreters if one.fix]
    return "\n".join([table(rows), *diagnosis.notes, *fixes])
