"""Replace a bundle folder so that, whenever the process dies, the old or the new one is there whole."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import glob
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from attn_export.options import Options
from attn_runtime.bundle import Bundle
from attn_runtime.errors import AttnError
from attn_runtime.manifest import CHECKER_FILE, MANIFEST_FILE, REPORT_FILE

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def destination(options: Options, name: str) -> Path:
    plain = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"
    path = (
        Path(options.out) if options.out else Path("models") / f"{plain}-{options.format}-{options.precision}"
    )
    _require_replaceable(path)
    return path


def _require_replaceable(path: Path) -> None:
    if Path.cwd().is_relative_to(path.resolve()):
        raise AttnError(
            f"--out is {path}, which holds the current folder. Name a folder for the bundle alone."
        )
    is_bundle = (path / MANIFEST_FILE).is_file() and (path / CHECKER_FILE).is_file()
    if path.exists() and not is_bundle and (not path.is_dir() or any(path.iterdir())):
        raise AttnError(
            f"--out is {path}, which {'holds other files' if path.is_dir() else 'is a file'}; expected a new "
            "folder, an empty one or an earlier bundle. Nothing was changed. "
            f"Try {path.parent / (path.name + '-bundle')}."
        )


@contextlib.contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Path]:
    """An empty folder on the destination's file system, which is gone afterwards."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.partial-"
    workspace = path.with_name(prefix + secrets.token_hex(4))
    with contextlib.ExitStack() as stack:
        with _locked(path.parent):
            for left in path.parent.glob(f"{glob.escape(prefix)}*"):
                with contextlib.suppress(OSError), _locked(left, fcntl.LOCK_NB):  # unlocked: its export died
                    shutil.rmtree(left)
            (workspace / "bundle").mkdir(parents=True)
            stack.enter_context(_locked(workspace))
        stack.callback(shutil.rmtree, workspace, ignore_errors=True)
        yield workspace / "bundle"


def publish(folder: Path, path: Path) -> None:
    path = path.resolve()
    for written in (*folder.iterdir(), folder):
        _flush(written)
    with _locked(path.parent):
        _require_replaceable(path)
        if path.exists():
            _carry_over(path, folder)
            _exchange(folder, path)
        else:
            folder.rename(path)
    _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _carry_over(old: Path, new: Path) -> None:
    """Keep what the user put in the old bundle. Its report goes, as that describes another model."""
    replaced = {REPORT_FILE, *(path.name for path in new.iterdir())}
    with contextlib.suppress(AttnError):
        replaced |= set(Bundle.open(old).manifest.files)
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, _: replaced if Path(folder) == old else (),
        dirs_exist_ok=True,
    )


def _exchange(new: Path, old: Path) -> None:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    # Not Linux, or a file system with no atomic swap. Between these renames the old bundle is at `aside`.
    aside = old.rename(old.with_name(f"{old.name}.previous-{secrets.token_hex(4)}"))
    new.rename(old)
    shutil.rmtree(aside)
