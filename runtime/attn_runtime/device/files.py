"""Files without a name, swapping two names at once, and finding the programs that use a folder."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

MODEL_COPY = "attn-model"  # the label of an anonymous file that holds a model
_AT_FDCWD, _RENAME_EXCHANGE, _MFD_CLOEXEC = -100, 2, 1


def anonymous_file(label: str) -> IO[bytes]:
    """A file that is gone once it is closed. On Linux it is in memory: a Pi's disks may all be read-only."""
    # Through libc, as some builds of Python, such as conda's, lack os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    if create and (descriptor := create(label.encode(), _MFD_CLOEXEC)) >= 0:
        return os.fdopen(descriptor, "w+b")
    return tempfile.TemporaryFile()


def path_of(file: IO[bytes]) -> str:
    """The path under which this process can open an anonymous file again, if the system has one."""
    return f"{'/proc/self/fd' if sys.platform == 'linux' else '/dev/fd'}/{file.fileno()}"


def anonymous_bytes(label: str) -> int:
    """The size of this process's anonymous files in memory that have this label."""
    sizes = {}
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # closed by now
            if link.readlink().name.startswith(f"memfd:{label}"):
                status = link.stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def exchange(one: Path, other: Path, aside: Path) -> None:
    """Swap two names in one step. Only some of Linux's file systems can; elsewhere `other` passes `aside`."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0:
        return
    other.rename(aside)
    one.rename(other)
    aside.rename(one)


def programs_in(folder: Path) -> list[str]:
    """Those that work in a folder or have a file open there, as far as this user may see."""
    real, found = folder.resolve(), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            if any(_leads_into(link, real) for link in (process / "cwd", *(process / "fd").iterdir())):
                name = (process / "comm").read_text(errors="replace").strip()
                found.append(f"{name} (process {process.name})")
    return found


def _leads_into(link: Path, folder: Path) -> bool:
    try:
        return link.readlink().is_relative_to(folder)
    except OSError:  # closed by now
        return False
