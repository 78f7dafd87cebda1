"""The copies of one deployed bundle. A copy stays for as long as a program uses it.

What the user adds belongs to the newest copy. It moves there, and leaves a *forward* behind: a link through
which a running program still reads and writes it.
"""

from __future__ import annotations

import fcntl
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from attn_runtime.bundle.manifest import MANIFEST_FILE, Manifest
from attn_runtime.device.files import exchange, programs_in
from attn_runtime.errors import AttnError

VENV, MARKS_FILE = "venv", ".attn-source"
_FORWARD = re.compile(r"\.\./[0-9a-f]{32}/([^/]+)")


def new_name() -> str:
    return uuid.uuid4().hex


def manifest_of(copy: Path) -> Manifest | None:
    try:
        return Manifest.from_json((copy / MANIFEST_FILE).read_bytes())
    except (AttnError, OSError):
        return None


def _ours(copy: Path) -> list[str]:
    """The manifest is last, so that a copy that is half deleted still says what is ours."""
    manifest = manifest_of(copy)
    return [*(manifest.files if manifest else ()), VENV, MARKS_FILE, MANIFEST_FILE]


def _forwarded(path: Path) -> str | None:
    """If this is a forward, the name that it leads to."""
    match = _FORWARD.fullmatch(str(path.readlink())) if path.is_symlink() else None
    return match[1] if match else None


def _point(link: Path, target: Path) -> None:
    fresh = link.with_name(new_name())
    fresh.symlink_to(Path("..", target.parent.name, target.name))
    fresh.replace(link)


def carry_over(copies: Sequence[Path], new: Path) -> None:
    """Move the user's files to `new`. Of two with one name, the one written last keeps it."""
    added, forwards = [], []
    for copy in copies:
        ours = _ours(copy)
        for path in copy.iterdir():
            with suppress(FileNotFoundError):  # a program's temporary file
                if name := _forwarded(path):
                    forwards.append((path, new / name))
                elif path.name not in ours:
                    added.append((path.lstat().st_mtime_ns, path))
    for _, path in sorted(added, reverse=True):
        spare, target = new / f"{path.name}.older-{new_name()[:8]}", new / path.name
        target = spare if os.path.lexists(target) else target
        _point(target, target)  # the forward, once the two have changed places
        try:
            exchange(target, path, aside=spare.with_name(f"{spare.name}-moving"))
        except FileNotFoundError:
            target.unlink()
        except OSError:  # such as a folder that root made: it stays, and the new copy leads to it
            _point(target, path)
    for link, target in forwards:  # so that none leads through a copy that is about to go
        _point(link, target)


def users_of(copy: Path) -> list[str]:
    if programs := programs_in(copy):
        return programs
    try:
        with (copy / MANIFEST_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # an open `Bundle` has a shared lock
    except BlockingIOError:
        return ["another user's program"]
    except FileNotFoundError:
        pass
    return []


def delete(copy: Path) -> None:
    """Only our own files. If one of the user's has appeared, the folder waits for the next deploy."""
    with suppress(OSError):
        for path in (*filter(_forwarded, copy.iterdir()), *(copy / name for name in _ours(copy))):
            path.unlink(missing_ok=True)
        copy.rmdir()
