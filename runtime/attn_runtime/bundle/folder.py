"""A bundle folder, whose files are only ever handed out after their hash has been checked."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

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
        return cls(folder, Manifest.from_json(_read(folder / MANIFEST_FILE, MAX_MANIFEST_BYTES)))

    def read(self, name: str) -> bytes:
        # Interpreters get these bytes, never the path: a damaged or changing file can crash them.
        if name not in self.manifest.files or not (self.path / name).is_file():
            raise AttnError(f"{self.path / name} is missing. Copy the whole bundle folder again.")
        content = _read(self.path / name, MAX_FILE_BYTES)
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise AttnError(
                f"{self.path / name} is damaged: its SHA-256 is not the one in the manifest. "
                "Copy the bundle again, or export it again."
            )
        return content


def _read(path: Path, limit: int) -> bytes:
    size = path.stat().st_size
    if size > limit:
        raise AttnError(f"{path} is damaged: it has {size} bytes and the limit is {limit}. Export it again.")
    return path.read_bytes()
