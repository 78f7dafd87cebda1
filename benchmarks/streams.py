"""Streams: one step of a Keras model beside the whole window, and a language model beside llama.cpp."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import attn_runtime
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle import vectors
from attn_runtime.interpreters.backends import open_interpreter
from attn_runtime.interpreters.runtimes import FOR_FORMAT
from attn_runtime.tasks.tokenizer import Tokenizer
from attn_runtime.verify.measures import decibels, divergences, energy
from benchmarks.contest import Entry, ours, stock
from benchmarks.corpus import sentences
from benchmarks.costs import timed_command
from benchmarks.decoding_worker import FLASH, opened
from benchmarks.tables import Row
from benchmarks.workloads import Workload

CONTEXT, WIDTH, BLOCKS, HEADS, CHANNELS = 256, 256, 4, 4, 9
ROUNDS, STEPS = 15, 16
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, PASSAGE_TOKENS, PROMPT_TOKENS = 4, 512, 128


def _readings(count: int, seed: int) -> Array:
    """Noisy waves, one position longer than the context."""
    random, times = np.random.default_rng(seed), np.arange(CONTEXT + 1)[:, None]
    rates, phases = (random.uniform(0.05, top, (count, 1, CHANNELS)) for top in (0.6, 7))
    return (np.sin(rates * times + phases) + random.normal(0, 0.1, (count, CONTEXT + 1, CHANNELS))).astype(
        np.float32
    )


class Positions(layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.table = layers.Embedding(CONTEXT, WIDTH)

    def call(self, x: Any) -> Any:
        return x + self.table(ops.arange(CONTEXT))


@dataclass(frozen=True)
class _Forecaster(Workload):
    @cached_property
    def exported(self) -> Any:
        """Briefly trained to predict the next reading."""
        keras.utils.set_random_seed(0)
        given = keras.Input((CONTEXT, CHANNELS), name="x")
        x = Positions()(layers.Dense(WIDTH)(given))
        for _ in range(BLOCKS):
            normal = layers.LayerNormalization()(x)
            x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normal, normal, use_causal_mask=True)
            x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x)))
        model = keras.Model(given, layers.Dense(CHANNELS, name="next")(layers.LayerNormalization()(x)))
        model.compile(keras.optimizers.Adam(3e-4), "mse")
        waves = _readings(240, 0)
        model.fit(waves[:, :-1], waves[:, 1:], batch_size=4, verbose=0)
        return model

    def _samples(self) -> Iterator[Arrays]:
        return ({"x": one[None, :-1]} for one in (*_readings(self.calibrate, 1), *_readings(self.judge, 2)))


def mean_ms(call: Callable[[], object], count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        call()
    return 1e3 * (time.perf_counter() - began) / count


def _against_the_window(entry: Entry, peer: Entry, feeds: list[Array], expected: Array) -> Row:
    model = attn_runtime.load(entry.path, threads=1)
    interpreter, stream = open_interpreter(model.runtime, peer.path.read_bytes(), 1), model.stream()

    def whole(x: Array) -> Array:
        return next(iter(interpreter("serving_default", {"x": x}).values()))

    def stepwise(x: Array) -> Array:
        stream.reset()
        return np.concatenate([stream.feed(x[:, at, None])["next"] for at in range(CONTEXT)], 1)

    snrs = [
        decibels(energy(expected), energy(np.concatenate(list(map(run, feeds))) - expected))
        for run in (stepwise, whole)
    ]
    x, steps, windows = feeds[0], [], []
    for _ in range(ROUNDS):  # in turns, so that both meet the same noise
        stream.reset()
        stream.feed(x[:, : -STEPS - 1])
        stream.feed(x[:, :1])
        steps.append(mean_ms(lambda: stream.feed(x[:, :1]), STEPS))
        whole(x)
        windows.append(mean_ms(lambda: whole(x), 3))
    sliding = model.stream(window=CONTEXT)
    sliding.feed(x)
    return {
        "runtime": model.runtime,
        "step_ms": statistics.median(steps),
        "stock_window_ms": statistics.median(windows),
        "times_as_fast": statistics.median(windows) / statistics.median(steps),
        "snr_db": snrs[0],
        "stock_SNR_dB": snrs[1],
        "sliding_step_ms": mean_ms(lambda: sliding.feed(x[:, :1]), 8 * CONTEXT),
        "growth_mb_over_100000_steps": worker("endless", 1, str(entry.path)),
    }


def steps() -> list[Row]:
    workload = _Forecaster("forecaster", "forecaster")
    recorded = vectors.unpack(workload.vectors_file.read_bytes())
    feeds = [feed["x"] for feed in recorded[vectors.INPUT]]
    expected = np.concatenate([answer["next"] for answer in recorded[vectors.ORIGINAL]])
    pairs = zip(ours(workload, stream=True), stock(workload, ("TFLite dynamic", "ORT dynamic")), strict=True)
    return [_against_the_window(*pair, feeds, expected) for pair in pairs]


def worker(mode: str, threads: int, *names: str) -> Any:
    words = [sys.executable, "-m", "benchmarks.decoding_worker", mode, str(threads), *names]
    return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)


def _agreement(name: str, passages: Array, expected: list[Array]) -> Row:
    """Each passage starts as a prompt, and goes on a token at a time."""
    writer, found, same = opened(name, 2), [], []
    for ids, wanted in zip(passages, expected, strict=True):
        writer.reset()
        pieces = np.split(ids, range(PROMPT_TOKENS, len(ids)))
        got = np.array([writer.logits(piece) for piece in pieces])
        found.append(divergences(wanted.astype(np.float64), got.astype(np.float64)))
        same.append(wanted.argmax(-1) == got.argmax(-1))
    return {"kl": f"{np.mean(found):.4f}", "same_top_token": f"{np.mean(same):.1%}"}


def decoders() -> list[Row]:
    """The exports get no data, as a user's first would. Only this measurement reads the passages."""
    from benchmarks import llama_peer

    workload, rows = Workload("SmolLM2", SMOLLM), {}
    for format, precision in (*((format, "int8") for format in FOR_FORMAT), ("tflite", "int4")):
        path = workload.folder / f"{format}-{precision}"
        words = (sys.executable, "-m", "attn_export", format, SMOLLM, f"--{precision}", "--out", path)
        cost = {
            f"export_{key}": value
            for key, value in timed_command(path.name, *words)[0].items()
            if key != "what"
        }
        rows[str(path)] = {"file": f"{format} {precision}", "mb": Entry("", format, path).megabytes, **cost}
    peer = llama_peer.converted(SMOLLM, workload.folder / "q8_0.gguf")
    for ending in ("", FLASH):
        rows[f"{peer}{ending}"] = {"file": f"llama.cpp Q8_0{ending}", "mb": peer.stat().st_size / 1e6}

    original = workload.original
    ids = Tokenizer(original.tokenizer or "").ids(" ".join(sentences()[500:]))
    passages = np.array(ids[: PASSAGES * PASSAGE_TOKENS], np.int32).reshape(PASSAGES, -1)
    expected = [
        original.expected({"input_ids": one[None]})["logits"][0, PROMPT_TOKENS - 1 :] for one in passages
    ]
    for (name, row), rates in zip(rows.items(), worker("race", 1, *rows), strict=True):
        row |= rates | _agreement(name, passages, expected) | worker("memory", 1, name)
        # Idle threads spin, so with two each engine has a process of its own.
        row |= {f"{key}_2_threads": rate for key, rate in worker("race", 2, name)[0].items() if "128" in key}
    return list(rows.values())
