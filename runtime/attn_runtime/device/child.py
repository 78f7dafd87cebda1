"""Run this package in another process, because interpreters can crash the one they are in."""

from __future__ import annotations

import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_BOOTSTRAP = (
    "import runpy, sys; sys.path[0] = sys.argv.pop(1); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def run(words: Iterable[object], **options: Any) -> subprocess.CompletedProcess[str]:
    """Capture a command's output as text, whatever its exit status."""
    return subprocess.run(
        list(map(str, words)), capture_output=True, errors="replace", check=False, **options
    )


def run_module(
    module: str, *arguments: str, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    # The child's path starts at this package's home, which may be check.pyz, and not at the current folder.
    home = Path(__file__).parents[2]
    return run([sys.executable, "-c", _BOOTSTRAP, home, module, *arguments], timeout=timeout)


def cause_of_death(process: subprocess.CompletedProcess[str]) -> str:
    if process.returncode < 0:
        return f"died of {signal.Signals(-process.returncode).name}"
    last = (process.stderr.strip().splitlines() or [f"exit status {process.returncode}"])[-1]
    return last.removeprefix("error: ")
