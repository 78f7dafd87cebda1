"""Deployed bundles. FOLDER/NAME is a link to one copy, so that a new copy replaces it in one step."""

from __future__ import annotations

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import MANIFEST_FILE
from attn_runtime.commands.installing.protocol import send
from attn_runtime.errors import AttnError

HIDDEN, VENV = ".attn", "venv"
PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Store:
    link: Path
    copies: Path
    incoming: Path
    environments: Path

    @classmethod
    @contextmanager
    def opened(cls, folder: Path, name: str) -> Iterator[Store]:
        hidden = folder / HIDDEN
        store = cls(folder / name, hidden / "copies" / name, hidden / "incoming", hidden / "environments")
        is_ours = store.link.is_symlink() and store.link.resolve().parent == store.copies.resolve()
        if os.path.lexists(store.link) and not is_ours:
            raise AttnError(
                f"{store.link} exists, and `deploy` did not make it. Move it, or choose another --dir."
            )
        store.copies.mkdir(parents=True, exist_ok=True)
        with (hidden / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                send(progress="Waiting for another deploy to finish")
                fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(store.incoming, ignore_errors=True)  # what a power cut left
            try:
                yield store
            finally:
                shutil.rmtree(store.incoming, ignore_errors=True)

    def receive(self, sizes: Mapping[str, int], stream: IO[bytes]) -> Path:
        self.incoming.mkdir()
        needed, free = sum(sizes.values()), shutil.disk_usage(self.incoming).free
        if needed > free:
            raise AttnError(f"the bundle takes {needed >> 20} MiB and {free >> 20} MiB are free. Make room.")
        for name, left in sizes.items():
            with (self.incoming / name).open("wb") as file:
                while left:
                    piece = stream.read(min(left, PIECE_BYTES))
                    if not piece:
                        raise AttnError(f"the connection closed in the middle of {name}. Deploy again.")
                    left -= file.write(piece)
        return self.incoming

    def switch(self, venv: Path) -> Path:
        """Make the received copy the deployed one."""
        new = self.copies / uuid.uuid4().hex
        (self.incoming / VENV).symlink_to(os.path.relpath(venv, new))
        self.incoming.rename(new)
        self.incoming.mkdir()
        (self.incoming / "link").symlink_to(new.relative_to(self.link.parent))
        os.sync()  # a Pi is often switched off by pulling its plug
        (self.incoming / "link").replace(self.link)
        for old in self.copies.iterdir():
            if old != new:
                with suppress(AttnError, OSError):
                    _retire(old, new)
        return self.link


def _retire(old: Path, new: Path) -> None:
    """Delete our files, and move over any that the user put beside them."""
    ours = [*Bundle.open(old).manifest.files, VENV, MANIFEST_FILE]
    for path in old.iterdir():
        if path.name not in ours and not os.path.lexists(new / path.name):
            path.rename(new / path.name)
    for name in ours:
        (old / name).unlink(missing_ok=True)
    old.rmdir()
