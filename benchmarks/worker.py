"""Child process that runs model files. It needs only the runtime, so it also runs on 2.14 and under qemu.

`MODE RUNTIME THREADS VECTORS FILE...`, where MODE is `judge`, `race`, `count` or `hops`.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle import vectors
from attn_runtime.device import system
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.backends import open_interpreter
from attn_runtime.model import load
from attn_runtime.verify.measures import decibels, energy

RACE_SECONDS, MIN_ROUNDS, TURN_SECONDS = 0.3, 5, 0.01
LENGTH_STEP = 8  # between the lengths of a peer's static files for text
Runner = Callable[[Arrays], Array]


def _runner(path: Path, runtime: str, threads: int, output: str) -> Runner:
    """Our bundles run through `Model.run`, with its checks; the peers get the bare interpreter."""
    if path.suffix == ".tflite" and path.is_dir():
        return _by_length(path, runtime, threads, output)
    if path.is_dir():
        model = load(path, runtime=runtime, threads=threads)
        return lambda feed: model.run(feed)[output]
    interpreter = open_interpreter(runtime, path.read_bytes(), threads)

    interpreter.prepare("serving_default", threads)

    def published(feed: Arrays) -> Array:
        wide = {name: array.astype(np.int64) for name, array in feed.items()}
        pooled = interpreter("", wide | {"token_type_ids": 0 * wide["input_ids"]})["last_hidden_state"].mean(
            1
        )
        return pooled / np.linalg.norm(pooled)

    def stock(feed: Arrays) -> Array:
        return interpreter("serving_default", feed)[output]

    return published if path.name.startswith("published") else stock


def _by_length(folder: Path, runtime: str, threads: int, output: str) -> Runner:
    runners = {int(file.stem): _runner(file, runtime, threads, output) for file in folder.iterdir()}

    def padded(feed: Arrays) -> Array:
        count = feed["input_ids"].shape[1]
        zeros = np.zeros((1, -count % LENGTH_STEP), np.int32)
        return runners[count + zeros.size]({name: np.hstack([ids, zeros]) for name, ids in feed.items()})

    return padded


def _timed_feeds(feeds: list[Arrays]) -> list[Arrays]:
    is_mixed = len({next(iter(feed.values())).shape for feed in feeds}) > 1
    return feeds[: 24 if is_mixed else 1]


def _count(run: Runner, feeds: list[Arrays], expected: Array) -> dict[str, float]:
    got = run(feeds[0])
    os.getppid()  # icount.c reports at each of these calls
    for feed in feeds:
        run(feed)
    os.getppid()
    return {"snr_db": decibels(energy(expected), energy(np.nan_to_num(got) - expected)), "calls": len(feeds)}


def _count_hops(bundle: str, runtime: str, x: Array) -> dict[str, float]:
    """Of a stream whose window is full."""
    model = load(bundle, runtime=runtime, threads=1)
    stream, hops = model.stream(window=x.shape[1]), model.bundle.manifest.entries[1].hops
    pieces = np.split(x, hops.count if hops else x.shape[1], 1)
    for piece in pieces * 2:
        stream.feed(piece)
    os.getppid()
    for piece in pieces:
        stream.feed(piece)
    os.getppid()
    return {"calls": len(pieces)}


def _judge(start: Callable[[], Runner], feeds: list[Arrays], expected: list[Array]) -> dict[str, float]:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, began = system.peak_memory(), time.perf_counter()
    run = start()
    load_ms = 1e3 * (time.perf_counter() - began)
    for feed in feeds[:2]:
        run(feed)
    added_mb = (system.peak_memory() - before) / 1e6
    got, wanted = np.concatenate(list(map(run, feeds))), np.concatenate(expected)
    cosines = (got * wanted).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(wanted, axis=-1)
    return {
        "snr_db": decibels(energy(wanted), energy(np.nan_to_num(got) - wanted)),
        "mean_cosine": float(cosines.mean()),
        "min_cosine": float(cosines.min()),
        "load_ms": load_ms,
        "added_mb": added_mb,
    }


def _race(runners: list[Runner], feeds: list[Arrays]) -> list[float]:
    """Median milliseconds per call. Files take turns, so that they all meet the same noise."""
    times: list[list[float]] = [[] for _ in runners]
    deadline = time.perf_counter() + RACE_SECONDS * len(runners)
    while len(times[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for run, own in zip(runners, times, strict=True):
            run(feeds[0])  # warms the cache
            calls, began = 0, time.perf_counter()
            while time.perf_counter() - began < TURN_SECONDS:
                calls += len(list(map(run, feeds)))
            own.append((time.perf_counter() - began) / calls)
    return [1e3 * statistics.median(own) for own in times]


def main(mode: str, runtime: str, threads: str, vectors_file: str, *files: str) -> Any:
    recorded = vectors.unpack(Path(vectors_file).read_bytes())
    feeds, output = recorded[vectors.INPUT], next(iter(recorded[vectors.ORIGINAL][0]))
    expected = [answer[output] for answer in recorded[vectors.ORIGINAL]]
    __import__(runtimes.MODULES[runtime])

    def start(file: str = files[0]) -> Runner:
        return _runner(Path(file), runtime, int(threads), output)

    if mode == "judge":
        return _judge(start, feeds, expected)
    if mode == "race":
        return _race(list(map(start, files)), _timed_feeds(feeds))
    if mode == "hops":
        return [_count_hops(file, runtime, feeds[0]["x"]) for file in files]
    return [_count(start(file), _timed_feeds(feeds), expected[0]) for file in files]


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
