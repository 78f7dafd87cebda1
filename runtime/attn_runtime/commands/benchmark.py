"""Time a bundle on this device."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle import vectors
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.signature import Lengths
from attn_runtime.commands import workloads
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.model import Model, load
from attn_runtime.streams.names import STEP
from attn_runtime.streams.steps import stream_length

MIN_RUNS, MIN_WAITS, MAX_SECONDS = 5, 3, 3600
CONTEXTS, STEPS = (128, 512), 24


@dataclass(frozen=True)
class Latency:
    length: int
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Wait:
    """What the user of a task waits for, with the work before and after the model."""

    what: str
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
    latencies: tuple[Latency, ...]  # of `run`; if the bundle only streams, of a step at that position
    steps: tuple[Latency, ...] = ()  # the latter, for a bundle that does both
    prompt_per_second: float | None = None  # positions that a stream takes, when they come together
    waits: tuple[Wait, ...] = ()  # none if the bundle takes only arrays
    tokens_per_second: float | None = None  # that a language model writes
    untimed: str | None = None  # why the task could not be timed, such as a missing package

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> BenchResult:
        """From `bench --json`, of this release or an earlier one."""
        kinds: dict[str, Any] = {"latencies": Latency, "steps": Latency, "waits": Wait}
        tables: dict[str, Any] = {
            key: tuple(_row(kinds[key], one) for one in fields[key]) for key in kinds if key in fields
        }
        return replace(cls(**fields), **tables)


def _row(kind: Any, fields: dict[str, Any]) -> Any:
    types = {"what": str, "length": int, "runs": int}
    return kind(**{key: types.get(key, float)(value) for key, value in fields.items()})


def time_waits(model: Model, seconds: float) -> tuple[tuple[Wait, ...], str | None]:
    """The waits, or why the task does not run here. The model alone can be timed all the same."""
    _require_seconds(seconds)
    try:
        with TemporaryDirectory() as scratch:
            found, waits = workloads.of(model, Path(scratch)), []
            for what, start, units in found:
                start()()  # loads the graphs and the tokenizer
                times = [_time(start()) / units for _ in _rounds(seconds / len(found), MIN_WAITS)]
                waits.append(Wait(what, len(times), *_percentiles(times)))
    except AttnError as error:
        return (), str(error)
    return tuple(waits), None


def time_model(model: Model, seconds: float) -> tuple[Latency, ...]:
    """The latency of `run` on one full batch, for each static length."""
    if model.signature.only_streams:
        return time_steps(model, seconds)[0]
    return time_calls(model.bundle, lambda feed, graph: model.run(feed), seconds)


def time_calls(
    bundle: Bundle, call: Callable[[Arrays, Lengths], object], seconds: float
) -> tuple[Latency, ...]:
    _require_seconds(seconds)
    signature = bundle.manifest.signature
    feeds = {
        signature.graph_for(signature.lengths_of(one)): one for one in vectors.read(bundle)[vectors.INPUT]
    }
    latencies = []
    for graph, recorded in sorted(feeds.items()):
        arrays, rows, _ = inputs.validate(signature, inputs.pad(signature, recorded, graph))
        once = partial(call, inputs.take_rows(arrays, np.arange(signature.batch) % rows), graph)
        for _ in _rounds(seconds / len(feeds) / 5, 2):  # warm-up
            once()
        times = [_time(once) for _ in _rounds(seconds / len(feeds), MIN_RUNS)]
        latencies.append(_latency(max(graph, default=0), times))
    return tuple(latencies)


def time_steps(model: Model, seconds: float) -> tuple[tuple[Latency, ...], float]:
    """The latency of one hop at each of a few lengths, and the rate at which earlier positions were read."""
    _require_seconds(seconds)
    recorded = inputs.take_rows(vectors.read(model.bundle)[vectors.INPUT][-1], [0])
    stream, sequences = model.runner.stream_for(inputs.validate(model.signature, recorded)[0])
    limit, step = stream_length(model.bundle.manifest), model.bundle.manifest.entry(STEP)
    hop = step.hops.size if step and step.hops else 1
    least = {one.name: one.least for one in stream.signature.inputs}

    def advance(rows: int) -> None:
        ids = {name: one.take(np.arange(rows), 1, mode="wrap") for name, one in sequences.items()}
        stream.advance({name: np.where(one, one, 1) if least[name] else one for name, one in ids.items()})

    latencies, rates = [], []
    lengths = sorted({min(length, limit // 2) for length in CONTEXTS})
    advance(hop)  # loads the graph
    for length in lengths:
        steps = min(STEPS, (limit - length) // hop)
        times: list[float] = []
        for _ in _rounds(seconds / len(lengths), math.ceil(MIN_RUNS / steps)):
            stream.reset()
            rates.append(length / _time(partial(advance, length)))
            times += [_time(partial(advance, hop)) for _ in range(steps)]
        latencies.append(_latency(length, times))
    return tuple(latencies), float(np.median(rates))


def _require_seconds(seconds: float) -> None:
    if not 0 < seconds <= MAX_SECONDS:
        raise AttnError(f"got {seconds} seconds; expected more than 0 and at most {MAX_SECONDS}.")


def _percentiles(times: list[float]) -> list[float]:
    return [1e3 * float(value) for value in np.percentile(times, [50, 90, 99])]


def _latency(length: int, times: list[float]) -> Latency:
    return Latency(length, len(times), *_percentiles(times))


def _rounds(seconds: float, least: int) -> Iterator[int]:
    """Counts until both the time and the least number of rounds have passed."""
    deadline = time.perf_counter() + seconds
    return takewhile(lambda done: done < least or time.perf_counter() < deadline, count())


def _time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def bench(
    bundle: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    threads: int | None = None,
    variant: str | None = None,
    seconds: float = 2.0,
) -> BenchResult:
    _require_seconds(seconds)
    start = time.perf_counter()
    model = load(bundle, runtime=runtime, threads=threads, variant=variant)
    load_ms = 1e3 * (time.perf_counter() - start)
    waits, untimed = time_waits(model, seconds / 2)
    if waits:
        seconds /= 2
    steps, rate = time_steps(model, seconds) if model.bundle.manifest.entry(STEP) else ((), None)
    latencies, steps = (steps, ()) if model.signature.only_streams else (time_model(model, seconds), steps)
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
        steps=steps,
        prompt_per_second=rate,
        waits=waits,
        tokens_per_second=next((1e3 / one.p50_ms for one in waits if one.what == workloads.NEXT_TOKEN), None),
        untimed=untimed,
    )
