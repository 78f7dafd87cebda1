"""Progress on stderr, and silence from the libraries underneath."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_ONE_AT_A_TIME = threading.RLock()  # file descriptors belong to the whole process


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
    """Drop all output but progress. TensorFlow logs from C++, so this works on the descriptors."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        sys.stdout.flush()
        sys.stderr.flush()
        terminal = stack.enter_context(os.fdopen(os.dup(2), "w"))
        sink = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        stack.callback(sys.stdout.flush)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield Progress(terminal if show_progress else None)
