"""Deployed bundles. FOLDER/NAME is a link to one copy, so that a new copy replaces it in one step."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from attn_runtime.commands.installer import copies
from attn_runtime.commands.installer.protocol import marks_of, send
from attn_runtime.errors import AttnError

HIDDEN = ".attn"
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

    def require_same_source(self, marks: Sequence[str]) -> None:
        if not self.link.exists():
            return
        manifest = copies.manifest_of(self.link)
        known = marks_of(manifest) if manifest else []
        with suppress(OSError, ValueError):  # the first releases kept none
            known += json.loads((self.link / copies.MARKS_FILE).read_bytes())
        if set(known).isdisjoint(marks):
            what = manifest.source.description if manifest else "its manifest cannot be read"
            raise AttnError(
                f"{self.link} holds a model that is not known to have the same source ({what}). Nothing was "
                "changed. To keep both, rename your bundle's folder or choose another --dir. To replace it, "
                "add --replace."
            )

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

    def switch(self, venv: Path, marks: Sequence[str]) -> list[str]:
        """Make the received copy the deployed one. Returns the programs that still use an earlier one."""
        earlier = [path for path in self.copies.iterdir() if path.is_dir()]
        new = self.copies / copies.new_name()
        (self.incoming / copies.VENV).symlink_to(os.path.relpath(venv, new))
        (self.incoming / copies.MARKS_FILE).write_text(json.dumps(marks))
        self.incoming.rename(new)
        copies.carry_over(earlier, new)
        self.incoming.mkdir()
        (self.incoming / "link").symlink_to(new.relative_to(self.link.parent))
        os.sync()  # a Pi is often switched off by pulling its plug
        (self.incoming / "link").replace(self.link)
        os.sync()
        running = []
        for copy in earlier:
            users = copies.users_of(copy)
            if not users:
                copies.delete(copy)
            running += users
        return running
