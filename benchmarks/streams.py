"""Streams: one step of a Keras model beside the whole window."""

import statistics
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
from attn_runtime.verify.measures import decibels, energy
from benchmarks.contest import Entry, ours, stock
from benchmarks.decoding_worker import worker
from benchmarks.tables import Row
from benchmarks.workloads import Workload

CONTEXT, WIDTH, BLOCKS, HEADS, CHANNELS = 256, 256, 4, 4, 9
ROUNDS, STEPS = 15, 16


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
