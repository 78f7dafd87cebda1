"""Replace a bundle folder so that, whenever the process dies, the old or the new one is there whole."""

import contextlib
import errno
import fcntl
import glob
import os
import secrets
import shutil
import tempfile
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
    with _descriptor(path.parent) as parent:
        fcntl.flock(parent, fcntl.LOCK_EX)
        destination.require_free(files)
        try:
            (_replace_files if path.is_mount() else _replace_folder)(files, path)
        except OSError as error:
            if error.errno not in _CANNOT_MOVE or not path.is_dir():
                raise
            _replace_files(files, path)
        os.fsync(parent)
    remember(Bundle.open(path), destination.origin)


@contextlib.contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _staged(files: Mapping[str, bytes], home: Path, old: Path) -> Iterator[Path]:
    """The files in a hidden folder inside `home`, no more readable than those in `old`."""
    prefix = f"{WORKSPACE}{old.name}-"
    for left in home.glob(f"{glob.escape(prefix)}????????"):  # we hold the lock, so its export died
        shutil.rmtree(left)
    # Not a TemporaryDirectory: its clean-up may change modes, and the user's files are linked in here.
    workspace = tempfile.mkdtemp(prefix=prefix, dir=home)
    try:
        folder = Path(workspace, "bundle")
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
    with _staged(files, path.parent, path) as folder:
        if not path.exists():
            _flush(folder)
            folder.rename(path)
            return
        ours = our_files(path)
        _carry_over(path, folder, ours)
        _flush(folder)
        exchange(folder, path, aside=path.with_name(f"{path.name}.previous-{secrets.token_hex(4)}"))
        for late in folder.iterdir():  # what someone wrote there in the meantime
            if late.name not in ours and not os.path.lexists(path / late.name):
                late.rename(path / late.name)


def _replace_files(files: Mapping[str, bytes], path: Path) -> None:
    """For a folder that cannot be moved, such as a mount point. The manifest comes last."""
    with _staged(files, path, path) as folder:
        outdated = our_files(path) - set(files)
        for name in files:
            (folder / name).replace(path / name)
        for name in outdated:
            (path / name).unlink()
    _flush(path)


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
