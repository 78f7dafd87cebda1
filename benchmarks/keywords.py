"""Keyword spotters that stream: each new hop beside the whole window, and what validating them costs."""

import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import keras
import numpy as np
from keras import layers

import attn_runtime
from attn_runtime.arrays import Array, Arrays
from attn_runtime.interpreters.backends import open_interpreter
from attn_runtime.interpreters.runtimes import FOR_FORMAT
from attn_runtime.verify.measures import decibels, energy
from benchmarks import arm
from benchmarks.contest import Entry, ours, stock
from benchmarks.costs import timed_command
from benchmarks.decoding_worker import worker
from benchmarks.small_models import keywords
from benchmarks.streams import mean_ms
from benchmarks.tables import Row
from benchmarks.workloads import Workload

FRAMES, BANDS, STRIDE, TRAINED, ROUNDS = 100, 40, 2, 2000, 25


@cache
def _clips() -> tuple[Array, Array]:
    """A second each, in frames of 10 ms. Those after TRAINED are for judging."""
    return keywords(FRAMES, 160, BANDS)


def _transformer(width: int, blocks: int) -> Callable[[Any], Any]:
    def body(x: Any) -> Any:
        x = layers.Conv1D(width, 4, STRIDE, "causal", activation="relu")(x)
        for _ in range(blocks):
            normal = layers.LayerNormalization()(x)
            x += layers.MultiHeadAttention(4, width // 4)(normal, normal, use_causal_mask=True)
            x += layers.Dense(width)(layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x)))
        return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))

    return body


def _recurrent(x: Any) -> Any:
    return layers.GRU(128)(layers.Conv1D(128, 4, STRIDE, "causal", activation="relu")(x))


BODIES = {
    "4 blocks of 128": _transformer(128, 4),
    "4 blocks of 256": _transformer(256, 4),
    "GRU of 128": _recurrent,
}


@dataclass(frozen=True)
class _Spotter(Workload):
    @cached_property
    def exported(self) -> Any:
        if (file := self.folder / "model.keras").exists():
            return keras.saving.load_model(file)
        keras.utils.set_random_seed(0)
        (x, y), given = (one[:TRAINED] for one in _clips()), keras.Input((FRAMES, BANDS), name="x")
        scaled = layers.Rescaling(1 / float(x.std()), -float(x.mean() / x.std()))(given)
        model = keras.Model(given, layers.Dense(10, name="word")(BODIES[self.name](scaled)))
        model.compile(
            keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        model.fit(x, y, epochs=3, verbose=0)
        model.save(file)
        return model

    def _samples(self) -> Iterator[Arrays]:
        return ({"x": one[None]} for one in _clips()[0])


def _row(workload: Workload, entry: Entry, peer: Entry) -> Row:
    model, (clips, labels) = attn_runtime.load(entry.path, threads=1), (one[TRAINED:] for one in _clips())
    stream, clip = model.stream(window=FRAMES), clips[:1]
    interpreter = open_interpreter(model.runtime, peer.path.read_bytes(), 1)

    def whole(x: Array) -> Array:
        return next(iter(interpreter("serving_default", {"x": x}).values()))

    def by_hops(x: Array) -> Array:
        stream.reset()
        return [stream.feed(hop) for hop in np.split(x, FRAMES // STRIDE, 1)][-1]["word"]

    expected = workload.exported.predict(clips, verbose=0)
    own, other = (np.concatenate([run(one[None]) for one in clips]) for run in (by_hops, whole))
    calls = {  # the stream's window is full by now, and slides
        "hop_ms": (lambda: stream.feed(clip[:, :STRIDE]), 100),
        "ms_a_hop_in_blocks": (lambda: stream.feed(clip[:, : 16 * STRIDE]), 10),
        "stock_window_ms": (lambda: whole(clip), 10),
    }
    times = [[mean_ms(*call) for call in calls.values()] for _ in range(ROUNDS)]  # in turns
    hop, block, window = map(statistics.median, zip(*times, strict=True))
    return {
        "model": workload.name,
        "runtime": model.runtime,
        **dict(zip(calls, (hop, block / 16, window), strict=True)),
        "times_as_fast": window / hop,
        "snr_db": decibels(energy(expected), energy(own - expected)),
        "stock_SNR_dB": decibels(energy(expected), energy(other - expected)),
        "right": " / ".join(str((one.argmax(-1) == labels).sum()) for one in (expected, own, other)),
        "growth_mb": worker("endless", 1, str(entry.path)),
    }


def _on_a76(workload: Workload, entry: Entry, peer: Entry) -> Row:
    """How many times as many instructions the window takes as a hop."""
    if not (qemu := arm.counting_qemu()):
        return {}
    (hop,), (window,) = (
        arm.counted(workload, [one], FOR_FORMAT[one.format][0], "pi5", qemu, mode)
        for one, mode in ((entry, "hops"), (peer, "count"))
    )
    return {"times_on_A76": window["pi5"] / hop["pi5"]}


def spotters() -> list[Row]:
    rows = []
    for name in BODIES:
        workload = _Spotter(name, name)
        # The stock tools need a GRU unrolled, and onnxruntime's integer convolution is slower than float.
        names = ("TFLite dynamic", "ORT dynamic, products")
        peers = stock(
            workload, ("TFLite dynamic, unrolled", "ORT dynamic, unrolled") if "GRU" in name else names
        )
        for pair in zip(ours(workload, stream=True), peers, strict=True):
            rows.append(_row(workload, *pair) | _on_a76(workload, *pair))
    return rows


def validation() -> list[Row]:
    """The same export with ever more labelled clips, which repeat."""
    name = next(iter(BODIES))
    workload, (clips, labels) = _Spotter(name, name), (one[TRAINED:] for one in _clips())
    assert workload.exported
    folder, rows = workload.folder, []
    for count in (0, 1_000, 10_000):
        flags: tuple[object, ...] = ()
        if count:
            places = np.arange(count) % len(clips)
            np.savez(folder / "labelled.npz", x=clips[places], y=labels[places])
            flags = "--validation", folder / "labelled.npz"
        words = sys.executable, "-m", "attn_export", "tflite", folder / "model.keras", "--int8", *flags
        rows.append(timed_command(f"{count:,} samples", *words, "--out", folder / "validated")[0])
    return rows
