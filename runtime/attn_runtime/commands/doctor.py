"""Say what this system is, which interpreters work on it, and how to get one that does."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from importlib import metadata

from attn_runtime.device import child, system
from attn_runtime.device.system import Device
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.runtimes import LITERT, ONNXRUNTIME, TFLITE_RUNTIME, release_numbers

PROBE_SECONDS = 120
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


def install_command(runtime: str, here: Device) -> str:
    if here.pointer_bits == 64:
        return f"{_VENV} && pip install {runtimes.pip_arguments(runtime)}"
    # PyPI has no 32-bit ARM numpy, so Debian's is used. pip would pick wheels by a 64-bit kernel's name.
    personality = "linux32 " if here.machine == "aarch64" else ""
    install = f"{personality}pip install --no-deps {runtime}"
    return f"sudo apt install python3-numpy libatomic1 && {_VENV} && {install}"


def _examine(runtime: str, here: Device, numpy: str | None) -> Finding:
    version = _version(runtime)
    if not runtimes.is_installed(runtime):
        reason = missing_wheel(runtime, here)
        if reason:
            return Finding(runtime, None, False, reason, None)
        return Finding(runtime, None, False, "not installed", install_command(runtime, here))
    if runtime == TFLITE_RUNTIME and numpy and release_numbers(numpy) >= (2,):
        return Finding(runtime, version, False, f"needs numpy 1.x, found {numpy}", "pip install 'numpy<2'")
    reinstall = f"pip install --upgrade --force-reinstall {runtimes.pip_arguments(runtime)}"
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
    if here.pointer_bits == 32 and here.machine == "aarch64":
        notes.append(
            "The kernel is 64-bit but Python is 32-bit, so aarch64 wheels do not load. "
            "Use the command below, or install 64-bit Raspberry Pi OS for the faster interpreters."
        )
    if not here.dot_product:
        notes.append("This core has no int8 dot product, so int8 gains less over float than on a Pi 5.")
    findings = tuple(_examine(runtime, here, numpy) for runtime in (LITERT, TFLITE_RUNTIME, ONNXRUNTIME))
    return Diagnosis(here, numpy, findings, tuple(notes))
