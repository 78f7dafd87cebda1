"""Facts about this computer, read without numpy."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from attn_runtime.device import files
from attn_runtime.errors import AttnError

_ARM_CORES = {
    "0xb76": "ARM1176",
    "0xc07": "Cortex-A7",
    "0xd03": "Cortex-A53",
    "0xd05": "Cortex-A55",
    "0xd08": "Cortex-A72",
    "0xd0b": "Cortex-A76",
}
_DOT_PRODUCT_FLAGS = {"asimddp", "avx_vnni", "avx512_vnni"}


@dataclass(frozen=True)
class Device:
    board: str
    core: str
    dot_product: bool
    machine: str
    pointer_bits: int
    glibc: str
    python: str


def _proc_fields(path: str) -> dict[str, str]:
    file = Path(path)
    lines = file.read_text().splitlines() if file.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def describe() -> Device:
    cpu = _proc_fields("/proc/cpuinfo")
    flags = (cpu.get("Features") or cpu.get("flags", "")).split()
    return Device(
        board=cpu.get("Model", "not a Raspberry Pi"),
        core=_ARM_CORES.get(cpu.get("CPU part", "")) or cpu.get("model name") or platform.machine(),
        dot_product=not _DOT_PRODUCT_FLAGS.isdisjoint(flags),
        machine=platform.machine(),
        pointer_bits=8 * struct.calcsize("P"),
        glibc=platform.libc_ver()[1] or "none",
        python=platform.python_version(),
    )


def has_ensurepip() -> bool:
    """Debian's Python cannot put pip into a new environment until root installs python3-venv."""
    return find_spec("ensurepip") is not None and find_spec("ensurepip.__main__") is not None


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, 4)


def available_memory() -> int:
    """Bytes that this process could still use."""
    fields = _proc_fields("/proc/meminfo")
    if "MemAvailable" not in fields:
        if not hasattr(os, "sysconf"):  # Windows, which grows its page file
            return sys.maxsize
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return sum(int(fields[key].split()[0]) for key in ("MemAvailable", "SwapFree")) * 1024


def peak_memory() -> int:
    """The most bytes that this process has held; 0 on Windows."""
    # Linux's ru_maxrss starts from the parent's peak, so VmHWM is the true figure there.
    status = _proc_fields("/proc/self/status")
    if "VmHWM" in status:
        peak, mapped = (int(status.get(key, "0").split()[0]) * 1024 for key in ("VmHWM", "RssShmem"))
        # It counts a page of a model's copy once for each graph that has read it. Each is in memory once.
        return peak - mapped + files.anonymous_bytes(files.MODEL_COPY)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_free_memory() -> None:
    """glibc keeps freed blocks that lie between used ones, until it is asked to give them back."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def cache_folder(project: str) -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / project
    except RuntimeError:
        raise AttnError("there is no home folder to keep a cache in. Set HOME or XDG_CACHE_HOME.") from None
