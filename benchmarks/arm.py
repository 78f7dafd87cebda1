"""ARM instructions per inference, counted by a qemu plugin. They are not cycles, and not times."""

from __future__ import annotations

import json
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


def count(
    workload: Workload, entries: Sequence[Entry], qemu: Sequence[str], boards: Sequence[str] = tuple(BOARDS)
) -> list[Row]:
    def one(job: tuple[Entry, str]) -> Row:
        entry, runtime = job
        row: Row = {"workload": workload.name, "runtime": runtime, "file": entry.name}
        for board in boards:
            with guest_python(
                board, "bookworm", requirements_for(runtime, SYSTEMS["bookworm"]), qemu
            ) as python:
                process = run_worker(python, "count", runtime, 1, workload, [entry])
            if process.returncode:
                return row | {"error": failure(process)}
            row |= json.loads(process.stdout) | {
                board: int(re.findall(r"ICOUNT (\d+)", process.stderr)[-1]) / 1e6
            }
        return row

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(
            pool.map(one, [(entry, runtime) for entry in entries for runtime in FOR_FORMAT[entry.format]])
        )
