"""A bundle folder, whose files are only ever handed out after their hash has been checked."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_runtime.bundle.manifest import MANIFEST_FILE, Manifest
from attn_runtime.errors import AttnError

MAX_MANIFEST_BYTES = 16 << 20
MAX_FILE_BYTES = 2 << 30  # neither model format can address more


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        folder = Path(path)
        if not (folder / MANIFEST_FILE).is_file():
            raise AttnError(
                f"{folder} is not a bundle: expected a folder that holds {MANIFEST_FILE}. "
                "Name the folder that attn-export wrote."
            )
        return cls(
            folder, Manifest.from_json(_within(folder / MANIFEST_FILE, MAX_MANIFEST_BYTES).read_bytes())
        )

    def read(self, name: str) -> bytes:
        # TFLite gets these bytes, never the path: it would map the file, and a changing one can crash it.
        content = _within(self._present(name), MAX_FILE_BYTES).read_bytes()
        self._require_hash(name, hashlib.sha256(content))
        return content

    @contextmanager
    def located(self, name: str) -> Iterator[Path]:
        """For a reader that copies the whole file at once, so that it is in memory one time less."""
        path, digest = _within(self._present(name), MAX_FILE_BYTES), hashlib.sha256()
        before = _identity(path)
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                digest.update(block)
        self._require_hash(name, digest)
        yield path
        if _identity(path) != before:
            raise AttnError(f"{path} changed while it was loading. Load the bundle again.")

    def _present(self, name: str) -> Path:
        if name not in self.manifest.files or not (self.path / name).is_file():
            raise AttnError(f"{self.path / name} is missing. Copy the whole bundle folder again.")
        return self.path / name

    def _require_hash(self, name: str, digest: Any) -> None:
        if digest.hexdigest() != self.manifest.files[name]:
            raise AttnError(
                f"{self.path / name} is damaged: its SHA-256 is not the one in the manifest. "
                "Copy the bundle again, or export it again."
            )


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _within(path: Path, limit: int) -> Path:
    size = path.stat().st_size
    if size > limit:
        raise AttnError(f"{path} is damaged: it has {size} bytes and the limit is {limit}. Export it again.")
    return path
