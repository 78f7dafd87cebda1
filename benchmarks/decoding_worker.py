"""Child process that runs streams: `MODE THREADS FILE...`, with one of `main`'s modes."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.folder import Bundle
from attn_runtime.device import system
from attn_runtime.interpreters import runtimes
from attn_runtime.model import load

CONTEXT, CONTEXTS, WRITTEN, ROUNDS = 1024, (128, 512), 32, 3
COUNTED = 8  # tokens written under emulation
ENDLESS = 100_000
FLASH = ", flash attention"


class Ours:
    def __init__(self, path: Path, threads: int) -> None:
        model = load(path, threads=threads)
        self.model, self._stream = model, model.stream()
        self.reset = self._stream.reset

    def logits(self, ids: Array) -> Array:
        return self._stream.advance(ids[None])["logits"][0, 0]


class LlamaCpp:
    def __init__(self, path: Path, threads: int, flash: bool, **settings: Any) -> None:
        import llama_cpp

        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
            **settings,
        )
        self._last, self.reset = llama_cpp.llama_get_logits_ith, self.model.reset

    def logits(self, ids: Array) -> Array:
        self.model.eval(ids.tolist())
        return np.ctypeslib.as_array(self._last(self.model.ctx, -1), (self.model.n_vocab(),)).copy()


def opened(name: str, threads: int) -> Ours | LlamaCpp:
    """A bundle, or a GGUF file whose name may be followed by FLASH."""
    path = Path(name.removesuffix(FLASH))
    return Ours(path, threads) if path.is_dir() else LlamaCpp(path, threads, name.endswith(FLASH))


def _rates(writer: Ours | LlamaCpp, context: int) -> dict[str, float]:
    """Tokens a second, in reading a prompt and then in writing."""
    ids = np.random.default_rng(0).integers(100, 40_000, context + WRITTEN, np.int32)
    writer.reset()
    began = time.perf_counter()
    writer.logits(ids[:context])
    read = time.perf_counter()
    for at in range(context, len(ids)):
        writer.logits(ids[at : at + 1])
    return {
        f"prompt_{context}": context / (read - began),
        f"writing_{context}": WRITTEN / (time.perf_counter() - read),
    }


def _race(writers: list[Ours | LlamaCpp], contexts: tuple[int, ...]) -> list[dict[str, float]]:
    rates: list[dict[str, list[float]]] = [defaultdict(list) for _ in writers]
    for context in contexts * ROUNDS:  # in turns, so that all meet the same noise
        for writer, own in zip(writers, rates, strict=True):
            for name, rate in _rates(writer, context).items():
                own[name].append(rate)
    return [{name: statistics.median(found) for name, found in own.items()} for own in rates]


def _memory(name: str, threads: int) -> dict[str, float]:
    """What loading adds to a process that has imported the engine, up to the end of the longer run."""
    path = Path(name)
    import_module(
        runtimes.MODULES[Bundle.open(path).manifest.variants[0].runtimes[0]] if path.is_dir() else "llama_cpp"
    )
    reset = Path("/proc/self/clear_refs")
    reset.write_text("5")  # the peak starts again from here
    before, began = system.peak_memory(), time.perf_counter()
    writer = opened(name, threads)
    if isinstance(writer, Ours):  # the peer holds its vocabulary too
        writer.model.tokenizer.encode("text", CONTEXT, True)
    writer.logits(np.ones(1, np.int32))
    load_ms = 1e3 * (time.perf_counter() - began)
    _rates(writer, CONTEXTS[-1])
    peak = system.peak_memory()
    reset.write_text("5")
    return {
        "load_ms": load_ms,
        "peak_mb": (peak - before) / 1e6,
        "held_mb": (system.peak_memory() - before) / 1e6,
    }


def _count(writer: Ours | LlamaCpp) -> None:
    """icount.c reports at each getppid: after a warm-up, a prompt, and the tokens written after it."""
    ids = np.random.default_rng(0).integers(100, 40_000, CONTEXTS[0] + 1 + COUNTED, np.int32)
    writer.logits(ids[:2])
    writer.reset()
    for pieces in ([ids[: CONTEXTS[0]]], [ids[CONTEXTS[0], None]], ids[-COUNTED:, None]):
        os.getppid()
        for piece in pieces:
            writer.logits(piece)
    os.getppid()


def _growth_mb(bundle: str, threads: int) -> float:
    """Of the peak, from a sliding stream's first hops to the rest."""
    model = load(bundle, threads=threads)
    (spec,), peaks = model.signature.inputs, []
    _, window, channels = model.signature.shape(spec, 1, ())
    stream, step = model.stream(window=window), model.bundle.manifest.entries[1]
    hop = np.arange((step.hops.size if step.hops else 1) * channels, dtype=np.float32).reshape(
        1, -1, channels
    )
    for count in (ENDLESS // 50, ENDLESS - ENDLESS // 50):
        for reading in range(count):
            stream.feed(np.sin(reading * hop))
        peaks.append(system.peak_memory())
    return (peaks[1] - peaks[0]) / 1e6


def main(mode: str, threads: str, *files: str) -> Any:
    if mode == "endless":
        return _growth_mb(files[0], int(threads))
    if mode == "count":
        return _count(opened(files[0], 1))
    if mode == "memory":
        return _memory(files[0], int(threads))
    return _race(
        [opened(file, int(threads)) for file in files], CONTEXTS[:1] if mode == "short_race" else CONTEXTS
    )


def worker(mode: str, threads: int, *names: str) -> Any:
    words = [sys.executable, "-m", "benchmarks.decoding_worker", mode, str(threads), *names]
    return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
