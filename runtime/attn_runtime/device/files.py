"""Folders that programs are using: who they are, and how to change a name under them."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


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
