"""How to use the cores: all on one call, or a worker with a call on each."""

from __future__ import annotations

import platform
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from attn_runtime.device import system
from attn_runtime.device.locks import SafeLock

Progress = Callable[[int], object]

# In multiply-adds. A call of under about 0.1 ms loses more by waking threads than it gains,
# and a Pi does far less in that time than an x86 core.
THREADED_WORK = 2e7 if platform.machine() in ("x86_64", "AMD64") else 2e6
WORKER_WORK = THREADED_WORK / 2  # for one call; under it, workers mostly wait for Python's lock
WORKERS_WORK = THREADED_WORK * 500  # for a list, to be worth loading a graph for each worker


def threads_for(work: float, threads: int, lengths_vary: bool) -> int:
    """For one call. A `work` of 0 is unknown. Threads cost more when calls differ in length."""
    return 1 if 0 < work < THREADED_WORK * (50 if lengths_vary else 1) else threads


def workers_for(works: Sequence[float], threads: int, memory_bytes: int) -> int:
    """For a list of calls. Each worker needs memory of its own."""
    if not 1 < threads <= len(works) or max(works) < WORKER_WORK or sum(works) < WORKERS_WORK:
        return 1
    return threads if threads * memory_bytes < system.available_memory() else 1


def for_each(
    work: Callable[[int], None], items: Sequence[int], workers: int, progress: Progress | None = None
) -> None:
    waiting, lock = iter(items), SafeLock()

    def drain() -> None:
        try:
            for item in waiting:
                work(item)
                if progress:
                    lock.run(progress, 1)
        finally:
            deque(waiting, 0)  # after an error or Ctrl-C the other workers stop too

    if workers == 1:
        return drain()
    with ThreadPoolExecutor(workers - 1) as pool:
        others = [pool.submit(drain) for _ in range(workers - 1)]
        drain()
        for other in others:
            other.result()
