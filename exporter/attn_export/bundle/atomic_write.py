"""Replace a bundle folder so that, whenever the process dies, the old or the new one is there whole."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import and_
from pathlib import Path

from attn_export.bundle.destination import WORKSPACE, Destination, our_files
from attn_export.bundle.provenance import remember
from attn_runtime.bundle.folder import Bundle
from attn_runtime.device.files import exchange

_CANNOT_MOVE = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)


def publish(files: Mapping[str, bytes], destination: Destination) -> None:
    path = destination.path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent):
        destination.require_free(files)
        try:
            if path.is_mount():
                raise OSError(errno.EBUSY, "a mount point")
            _replace_folder(files, path)
        except OSError as error:
            if error.errno not in _CANNOT_MOVE or not path.is_dir():
                raise
            _replace_files(files, path)
    remember(Bundle.open(path), destination.origin)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _written(files: Mapping[str, bytes], home: Path, old: Path) -> Iterator[Path]:
    """The files in a hidden folder inside `home`, no more readable than those in `old`."""
    prefix = f"{WORKSPACE}{old.name}-"
    for left in home.glob(f"{glob.escape(prefix)}{'?' * 8}"):  # we hold the lock, so its export died
        shutil.rmtree(left)
    workspace = home / (prefix + secrets.token_hex(4))
    workspace.mkdir(0o700)
    try:
        folder = workspace / "bundle"
        folder.mkdir()
        modes = {name: (old / name).stat().st_mode for name in our_files(old)}
        for name, content in files.items():
            (folder / name).write_bytes(content)
            _flush(folder / name)
            if modes:
                (folder / name).chmod(modes.get(name, reduce(and_, modes.values())))
        yield folder
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _replace_folder(files: Mapping[str, bytes], path: Path) -> None:
    with _written(files, path.parent, path) as folder:
        if path.exists():
            ours = our_files(path)
            _carry_over(path, folder, ours)
            _flush(folder)
            _exchange(folder, path)
            for late in folder.iterdir():  # what someone wrote there in the meantime
                if late.name not in ours and not os.path.lexists(path / late.name):
                    late.rename(path / late.name)
        else:
            _flush(folder)
            folder.rename(path)
    _flush(path.parent)


def _replace_files(files: Mapping[str, bytes], path: Path) -> None:
    """For a folder that cannot be moved, such as a mount point. The manifest comes last."""
    with _written(files, path, path) as folder:
        outdated = our_files(path) - set(files)
        for name in files:
            (folder / name).replace(path / name)
        for name in outdated:
            (path / name).unlink()
    _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _link(old: str, new: str) -> None:
    """The very same file, so that a program that has it open goes on writing to it."""
    try:
        os.link(old, new)
    except OSError:  # FAT has no links
        shutil.copy2(old, new)


def _carry_over(old: Path, new: Path, ours: set[str]) -> None:
    """Keep what the user put in the old bundle, and the folder's own mode."""
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, _: ours if Path(folder) == old else (),
        copy_function=_link,
        dirs_exist_ok=True,
    )


def _exchange(new: Path, old: Path) -> None:
    exchange(new, old, aside=old.with_name(f"{old.name}.previous-{secrets.token_hex(4)}"))
