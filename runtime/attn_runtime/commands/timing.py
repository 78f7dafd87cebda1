"""Time a bundle on this device."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle import vectors
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.signature import Lengths
from attn_runtime.bundle.task import Text
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.model import Model, load

MIN_RUNS, MAX_SECONDS = 5, 3600


@dataclass(frozen=True)
class Latency:
    length: int
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float


@dataclass(frozen=True)
class BenchResult:
    variant: str
    model_sha256: str
    runtime: str
    threads: int
    board: str
    core: str
    emulated: bool
    batch: int
    load_ms: float
    peak_memory_mb: float
    latencies: tuple[Latency, ...]


def time_model(model: Model, seconds: float) -> tuple[Latency, ...]:
    """The latency of `run` on one full batch, for each static length."""
    return time_calls(model.bundle, lambda feed, graph: model.run(feed), seconds)


def time_calls(
    bundle: Bundle, call: Callable[[Arrays, Lengths], object], seconds: float
) -> tuple[Latency, ...]:
    if not 0 < seconds <= MAX_SECONDS:
        raise AttnError(f"got {seconds} seconds; expected more than 0 and at most {MAX_SECONDS}.")
    signature = bundle.manifest.signature
    feeds = {
        signature.graph_for(signature.lengths_of(one)): one for one in vectors.read(bundle)[vectors.INPUT]
    }
    latencies = []
    for graph, recorded in sorted(feeds.items()):
        arrays, rows, _ = inputs.validate(signature, inputs.pad(signature, recorded, graph))
        once = partial(call, inputs.take_rows(arrays, np.arange(signature.batch) % rows), graph)
        _repeat(once, seconds / len(feeds) / 5, min_runs=2)  # warm-up
        times = _repeat(once, seconds / len(feeds), MIN_RUNS)
        p50, p90, p99 = (1e3 * float(value) for value in np.percentile(times, [50, 90, 99]))
        latencies.append(Latency(max(graph, default=0), len(times), p50, p90, p99))
    return tuple(latencies)


def _repeat(once: Callable[[], object], seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        once()
        times.append(time.perf_counter() - start)
    return times


def bench(
    bundle: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    threads: int | None = None,
    variant: str | None = None,
    seconds: float = 2.0,
) -> BenchResult:
    start = time.perf_counter()
    model = load(bundle, runtime=runtime, threads=threads, variant=variant)
    load_ms = 1e3 * (time.perf_counter() - start)
    if isinstance(model.task.preprocessor, Text) and find_spec("tokenizers"):
        model.tokenizer.encode("text", model.signature.lengths[-1], True)  # it can take more than the model
    latencies = time_model(model, seconds)
    here = system.describe()
    return BenchResult(
        variant=model.variant.name,
        model_sha256=model.bundle.manifest.files[model.variant.file],
        runtime=model.runtime,
        threads=model.threads,
        board=here.board,
        core=here.core,
        emulated="emulated" in here.board,
        batch=model.signature.batch,
        load_ms=load_ms,
        peak_memory_mb=system.peak_memory() / 1e6,
        latencies=latencies,
    )
