"""A bundle folder, whose files are only ever handed out after their hash has been checked."""

from __future__ import annotations

import hashlib
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attn_runtime.bundle.manifest import MANIFEST_FILE, Manifest
from attn_runtime.errors import AttnError

MAX_MANIFEST_BYTES = 16 << 20
MAX_FILE_BYTES = 2 << 30  # neither model format can address more
BLOCK_BYTES = 1 << 18


class _File:
    """A file that is held open, so that it can still be read after its folder was replaced or left."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._status = os.fstat(self.descriptor)

    @property
    def is_in_place(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), self._status)

    @property
    def is_rewritten(self) -> bool:
        now, then = os.fstat(self.descriptor), self._status
        return (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)

    def note_status(self, status: os.stat_result) -> None:
        self._status = status

    def blocks(self, limit: int, block_bytes: int) -> Iterator[bytes]:
        size = os.fstat(self.descriptor).st_size
        if size > limit:
            raise AttnError(
                f"{self.path} is damaged: it has {size} bytes and the limit is {limit}. Export it again."
            )
        if sys.platform == "win32":  # it has no pread, and lets nobody replace an open file
            yield self.path.read_bytes()
            return
        for at in range(0, size, block_bytes):  # threads and forks share the descriptor's own offset
            yield os.pread(self.descriptor, min(block_bytes, size - at), at)


@dataclass(frozen=True)
class Bundle:
    """It keeps the files that it was opened with, whatever is exported or deployed to `path` later."""

    path: Path
    manifest: Manifest
    _files: dict[str, _File] = field(repr=False, compare=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        folder = Path(path)
        if not (folder / MANIFEST_FILE).is_file():
            raise AttnError(
                f"{folder} is not a bundle: expected a folder that holds {MANIFEST_FILE}. "
                "Name the folder that attn-export wrote."
            )
        real = folder.resolve()
        files = {MANIFEST_FILE: _File(real / MANIFEST_FILE)}
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # tells `deploy` that this copy is in use; not every file system locks
                fcntl.flock(files[MANIFEST_FILE].descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        manifest = Manifest.from_json(b"".join(files[MANIFEST_FILE].blocks(MAX_MANIFEST_BYTES, BLOCK_BYTES)))
        files |= {name: _File(real / name) for name in manifest.files if (real / name).is_file()}
        return cls(folder, manifest, files)

    def read(self, name: str) -> bytes:
        return b"".join(self.blocks(name, MAX_FILE_BYTES))  # one block, which `join` does not copy

    def blocks(self, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[bytes]:
        """The hash is checked after the last block, so nothing may use them before the iterator has ended."""
        digest = hashlib.sha256()
        for block in self._present(name).blocks(MAX_FILE_BYTES, block_bytes):
            digest.update(block)
            yield block
        self._require_hash(name, digest)

    def verify(self, name: str) -> None:
        deque(self.blocks(name), maxlen=0)

    def descriptor(self, name: str) -> int:
        """For a reader that maps the file. It has to `require_intact` before each use."""
        return self._present(name).descriptor

    def require_intact(self, name: str) -> None:
        """Of a file that was verified before. One that was only touched, or replaced by its equal, passes."""
        held = self._files[name]
        if held.is_rewritten:
            status = os.fstat(held.descriptor)
            self.verify(name)
            held.note_status(status)

    @contextmanager
    def located(self, name: str) -> Iterator[Path | bytes]:
        """For a reader that copies the whole file at once: with a path, it is in memory one time less."""
        held = self._present(name)
        before = _identity(held.path)  # first, so that the file that is hashed cannot be swapped unseen
        if not held.is_in_place:
            yield self.read(name)
            return
        self.verify(name)
        yield held.path
        if _identity(held.path) != before:
            raise AttnError(f"{self.path / name} changed while it was loading. Load the bundle again.")

    def _present(self, name: str) -> _File:
        if name not in self.manifest.files or name not in self._files:
            raise AttnError(f"{self.path / name} is missing. Copy the whole bundle folder again.")
        return self._files[name]

    def _require_hash(self, name: str, digest: Any) -> None:
        if digest.hexdigest() == self.manifest.files[name]:
            return
        if self._files[name].is_rewritten or not self._files[MANIFEST_FILE].is_in_place:
            raise AttnError(f"{self.path / name} was overwritten after the bundle was opened. Load it again.")
        raise AttnError(
            f"{self.path / name} is damaged: its SHA-256 is not the one in the manifest. "
            "Copy the bundle again, or export it again."
        )


def _identity(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
