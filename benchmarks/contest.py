"""Build the files of a workload, and measure them side by side."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import attn_export
from attn_runtime.console import InternalError, captured
from attn_runtime.device import child
from attn_runtime.interpreters.runtimes import FOR_FORMAT, LITERT, ONNXRUNTIME, TFLITE_RUNTIME
from benchmarks import peers
from benchmarks.tables import Row
from benchmarks.workloads import Workload

OLD_PYTHON = Path(".venv-tflite-runtime/bin/python")
RUNTIMES = (LITERT, ONNXRUNTIME, *([TFLITE_RUNTIME] if OLD_PYTHON.exists() else []))
_WORKER = (
    f"import runpy, sys; sys.path.append({str(Path('runtime').resolve())!r}); "
    f"runpy.run_path({str(Path(__file__).with_name('worker.py'))!r}, run_name='__main__')"
)


@dataclass(frozen=True)
class Entry:
    name: str
    format: str
    path: Path  # a bundle of ours, or a peer's file

    @property
    def megabytes(self) -> float:
        files = self.path.glob(f"*.{self.format}") if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files) / 1e6


@cache
def _code_digest() -> str:
    files = sorted(Path(attn_export.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def ours(
    workload: Workload, name: str = "ours", formats: Iterable[str] = FOR_FORMAT, **options: Any
) -> list[Entry]:
    calibration = workload.calibration if workload.source else None
    chosen = {"precision": "int8", "calibration": calibration, **workload.options, **options}
    entries = [
        Entry(name, format, workload.folder / f"{name}-{format}-{_code_digest()}".replace(" ", "-"))
        for format in formats
    ]
    for entry in entries:
        if not entry.path.exists():
            with captured(1, 2):
                attn_export.export(workload.exported, format=entry.format, out=entry.path, **chosen)
    return entries


def stock(workload: Workload, names: Iterable[str]) -> list[Entry]:
    entries = []
    for name in names:
        try:
            with captured(1, 2):
                path = peers.file_of(name, workload)
        except InternalError as error:
            print(f"{name} cannot convert {workload.name}: {error.__cause__!r:.200}", file=sys.stderr)
            continue
        entries.append(Entry(name, path.suffix[1:], path))
    return entries


def run_worker(
    python: object, mode: str, runtime: str, threads: int, workload: Workload, entries: Sequence[Entry]
) -> subprocess.CompletedProcess[str]:
    words = [
        python,
        "-c",
        _WORKER,
        mode,
        runtime,
        threads,
        workload.vectors_file,
        *(entry.path for entry in entries),
    ]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)


def failure(process: subprocess.CompletedProcess[str]) -> str:
    return child.cause_of_death(process) if process.returncode < 0 else "does not load"


def contest(
    workload: Workload,
    entries: Sequence[Entry],
    runtimes: Sequence[str] = RUNTIMES,
    threads: Sequence[int] = (1, 2),
) -> list[Row]:
    """A row for each file on each interpreter: its error and times, or why it failed."""
    print(f"Measuring {workload.name}", file=sys.stderr)
    rows = []
    for runtime in runtimes:
        python, working = OLD_PYTHON if runtime == TFLITE_RUNTIME else sys.executable, {}
        for entry in (one for one in entries if runtime in FOR_FORMAT[one.format]):
            process = run_worker(python, "judge", runtime, 1, workload, [entry])
            row = {"workload": workload.name, "runtime": runtime, "file": entry.name, "mb": entry.megabytes}
            rows.append(
                row | ({"error": failure(process)} if process.returncode else json.loads(process.stdout))
            )
            if not process.returncode:
                working[entry] = rows[-1]
        for count in threads if working else ():
            # onnxruntime's idle threads spin, so with several its files must not share a process.
            heats = (
                [[entry] for entry in working] if runtime == ONNXRUNTIME and count > 1 else [list(working)]
            )
            printed = (run_worker(python, "race", runtime, count, workload, heat).stdout for heat in heats)
            times = [ms for heat in printed for ms in json.loads(heat)]
            for row, ms in zip(working.values(), times, strict=True):
                row[f"ms_{count}"] = ms
    return rows
