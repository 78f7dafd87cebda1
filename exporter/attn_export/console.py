"""Progress on stderr, and silence from the libraries underneath."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO, TypeVar

from tqdm import tqdm

from attn_runtime.muting import muted

Item = TypeVar("Item")


@dataclass(frozen=True)
class Progress:
    stream: TextIO | None = None

    def say(self, message: str) -> None:
        if self.stream:
            print(message, file=self.stream, flush=True)

    def over(self, items: Iterable[Item], message: str) -> Iterable[Item]:
        """Announce a step, with a bar on a terminal."""
        self.say(message)
        return tqdm(items, file=self.stream, leave=False, disable=None if self.stream else True)


@contextmanager
def silenced(show_progress: bool = False) -> Iterator[Progress]:
    """Drop all output but progress."""
    with os.fdopen(os.dup(2), "w") as terminal, muted(1, 2), warnings.catch_warnings(action="ignore"):
        yield Progress(terminal if show_progress else None)
