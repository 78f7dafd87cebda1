"""A lock that Ctrl-C cannot leave locked."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import Any, TypeVar

Result = TypeVar("Result")


class SafeLock:
    """Lets `count` threads run an action at once.

    An interrupt can fall between taking a lock and noting that, or just before the release. An RLock knows
    its owner, so after any exception a thread gives back whichever it has.
    """

    def __init__(self, count: int = 1) -> None:
        self._locks = [threading.RLock() for _ in range(count)]
        self._queues = cycle(self._locks)

    def run(self, action: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._run_locked(action, arguments)
        except BaseException:
            for lock in self._locks:
                with suppress(RuntimeError):  # not this thread's
                    lock.release()
            raise

    def _run_locked(self, action: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        # A function of its own, as in Python 3.11 no handler covers the line of a nested `try`.
        for lock in self._locks:
            if lock.acquire(False):
                break
        else:
            lock = next(self._queues)
            lock.acquire()
        try:
            return action(*arguments)
        finally:
            lock.release()
