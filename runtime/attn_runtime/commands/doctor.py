"""Say what this system is, which interpreters work on it, and how to get one that does."""

from __future__ import annotations

import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from attn_runtime.device import child, system
from attn_runtime.device.system import Device
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.runtimes import LITERT, ONNXRUNTIME, TFLITE_RUNTIME, release_numbers

PROBE_SECONDS = 120
APT_32_BIT = ("python3-numpy", "libatomic1")  # PyPI has no 32-bit ARM numpy
_VENV = "python3 -m venv --system-site-packages ~/attn && . ~/attn/bin/activate"


@dataclass(frozen=True)
class Finding:
    runtime: str
    version: str | None
    works: bool
    status: str
    fix: str | None


@dataclass(frozen=True)
class Diagnosis:
    device: Device
    numpy: str | None
    interpreters: tuple[Finding, ...]
    notes: tuple[str, ...]

    @property
    def healthy(self) -> bool:
        return any(finding.works for finding in self.interpreters)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def missing_wheel(runtime: str, here: Device) -> str | None:
    """Why pip cannot install this interpreter here, if it cannot."""
    if runtime != TFLITE_RUNTIME:
        return "no wheel for 32-bit Python" if here.pointer_bits == 32 else None
    if release_numbers(here.python) > (3, 11):
        return f"no wheel for Python {here.python} (3.11 is the last)"
    if here.machine.startswith("armv6"):
        return "no wheel for ARMv6 (Pi 1 and Zero)"
    if here.machine != "x86_64" and release_numbers(here.glibc) < (2, 34):
        return f"version 2.14 needs glibc 2.34 (Bookworm) and found {here.glibc}"
    return None


def apt_command(packages: Sequence[str]) -> str:
    # The package lists of a fresh image are out of date.
    return f"sudo apt update && sudo apt install {' '.join(packages)}"


def pip_arguments(runtime: str, here: Device) -> str:
    return f"--no-deps {runtime}" if here.pointer_bits == 32 else runtimes.pip_arguments(runtime)


def pip_command(arguments: str, here: Device) -> str:
    """Install into the environment that is in use, or a new one: Debian's pip refuses to work outside one."""
    is_32_bit = here.pointer_bits == 32
    packages, steps = list(APT_32_BIT) if is_32_bit else [], [_VENV, f"pip install {arguments}"]
    if sys.prefix != sys.base_prefix and find_spec("pip") and (find_spec("numpy") or not is_32_bit):
        steps = [f"{shlex.quote(sys.executable)} -m pip install {arguments}"]  # it may not be activated
    elif not system.has_ensurepip():
        packages.append("python3-venv")
    return " && ".join([apt_command(packages), *steps] if packages else steps)


def _examine(runtime: str, here: Device, numpy: str | None) -> Finding:
    version, arguments = _version(runtime), pip_arguments(runtime, here)
    if not runtimes.is_installed(runtime):
        reason = missing_wheel(runtime, here)
        if reason:
            return Finding(runtime, None, False, reason, None)
        return Finding(runtime, None, False, "not installed", pip_command(arguments, here))
    if runtime == TFLITE_RUNTIME and numpy and release_numbers(numpy) >= (2,):
        fix = pip_command(arguments, here)
        if here.pointer_bits == 32:  # Debian's is 1.x, and this one hides it
            fix = f"{shlex.quote(sys.executable)} -m pip uninstall numpy && {fix}"
        return Finding(runtime, version, False, f"needs numpy 1.x, found {numpy}", fix)
    reinstall = pip_command(f"--upgrade --force-reinstall {arguments}", here)
    try:
        probe = child.run_module("attn_runtime.commands.probe", runtime, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(runtime, version, False, f"gave no answer in {PROBE_SECONDS} s", reinstall)
    if probe.returncode == 0:
        return Finding(runtime, version, True, "works", None)
    status = child.cause_of_death(probe)
    if "SIGILL" in status:
        status += f": this build uses instructions that the {here.core} lacks"
    return Finding(runtime, version, False, status, reinstall)


def diagnose(here: Device | None = None) -> Diagnosis:
    here = here or system.describe()
    numpy = _version("numpy")
    notes = []
    if all(missing_wheel(runtime, here) for runtime in (LITERT, TFLITE_RUNTIME, ONNXRUNTIME)):
        notes.append(
            "No interpreter has a wheel for this system. Install 64-bit Raspberry Pi OS (on a Pi 3, Zero 2 "
            "or later), or 32-bit Bookworm (on a Pi 2)."
        )
    elif here.pointer_bits == 32 and here.machine == "aarch64":
        notes.append(
            "The kernel is 64-bit but Python is 32-bit, so aarch64 wheels do not load. "
            "Use the command below, or install 64-bit Raspberry Pi OS for the faster interpreters."
        )
    if not here.dot_product:
        notes.append("This core has no int8 dot product, so int8 gains less over float than on a Pi 5.")
    findings = tuple(_examine(runtime, here, numpy) for runtime in (LITERT, TFLITE_RUNTIME, ONNXRUNTIME))
    return Diagnosis(here, numpy, findings, tuple(notes))
