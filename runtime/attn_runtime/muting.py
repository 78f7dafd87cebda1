"""Interpreters and TensorFlow log from C++, so silence has to work on the file descriptors."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_ONE_AT_A_TIME = threading.RLock()  # descriptors belong to the whole process


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


@contextmanager
def muted(*descriptors: int) -> Iterator[None]:
    with _ONE_AT_A_TIME, Path(os.devnull).open("w") as sink, ExitStack() as stack:
        _flush()
        for descriptor in descriptors:
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        stack.callback(_flush)
        yield
