"""ARM instructions per inference, counted by a qemu plugin. They are not cycles, and not times."""

import json
import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attn_export.boards.guest import guest_python, requirements_for
from attn_export.boards.systems import BOARDS, SYSTEMS
from attn_runtime.interpreters.runtimes import FOR_FORMAT
from benchmarks.contest import Entry, Row, failure, run_worker
from benchmarks.workloads import BUILD, Workload


def counting_qemu() -> list[str] | None:
    """Debian's qemu has no plugins, so conda-forge's is fetched. None without micromamba and gcc."""
    qemu, plugin = BUILD.resolve() / "qemu/bin/qemu-execve-aarch64", BUILD.resolve() / "icount.so"
    if not plugin.exists():
        if not (shutil.which("micromamba") and shutil.which("gcc")):
            return None
        create = ["micromamba", "create", "-qy", "-p", str(qemu.parents[1]), "-c", "conda-forge", qemu.name]
        subprocess.run(create, check=True, capture_output=True)
        subprocess.run(
            ["gcc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("icount.c"), "-o", plugin], check=True
        )
    return [str(qemu), "-plugin", str(plugin)]


def counted(
    workload: Workload,
    entries: Sequence[Entry],
    runtime: str,
    board: str,
    qemu: Sequence[str],
    mode: str = "count",
) -> list[Row]:
    """Millions of instructions for one call of each file, under the board's name."""
    with guest_python(board, "bookworm", requirements_for(runtime, SYSTEMS["bookworm"]), qemu) as python:
        process = run_worker(python, mode, runtime, 1, workload, entries)
    if process.returncode and entries[1:]:  # each alone, to find the one that fails
        return [row for entry in entries for row in counted(workload, [entry], runtime, board, qemu, mode)]
    if process.returncode:
        return [{"error": failure(process)}]
    counts = re.findall(r"ICOUNT (\d+)", process.stderr)[1::2]
    return [
        {board: int(count) / row.pop("calls") / 1e6} | row
        for row, count in zip(json.loads(process.stdout), counts, strict=True)
    ]


def count(workload: Workload, entries: Sequence[Entry], qemu: Sequence[str]) -> list[Row]:
    def one(job: tuple[Entry, str]) -> Row:
        entry, runtime = job
        row: Row = {"workload": workload.name, "runtime": runtime, "file": entry.name}
        for board in BOARDS:
            if "error" not in row:
                row |= counted(workload, [entry], runtime, board, qemu)[0]
        return row

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(
            pool.map(one, [(entry, runtime) for entry in entries for runtime in FOR_FORMAT[entry.format]])
        )


def with_a76(workload: Workload, entries: Sequence[Entry], rows: list[Row]) -> list[Row]:
    """A contest's rows with the Pi 5's instructions, which do not depend on this computer's core."""
    qemu = counting_qemu()

    def add(format: str) -> None:
        runtime, by_name = FOR_FORMAT[format][0], {one.name: one for one in entries if one.format == format}
        own = [row for row in rows if row["runtime"] == runtime and "error" not in row]
        found = counted(workload, [by_name[row["file"]] for row in own], runtime, "pi5", qemu or ())
        for row, one in zip(own, found, strict=True):
            row["pi5"] = one.get("pi5", math.inf)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(add, FOR_FORMAT if qemu else ()))
    return rows
