"""Whole tasks, from what a user has to the answer: int8 bundles against float32 on onnxruntime."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any
from unittest import mock

import attn_runtime
from attn_runtime import runner
from attn_runtime.interpreters import backends
from attn_runtime.model import Model
from benchmarks.contest import Entry, ours
from benchmarks.corpus import sentences
from benchmarks.tables import Row
from benchmarks.workloads import Workload

RERANKER, VIT = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/vit-base-patch16-224"
QUERY, PASSAGES, ROUNDS = "how is an exception handled", 50, 5


@dataclass(frozen=True)
class _Task(Workload):
    items: Sequence[Any] = ()

    @cached_property
    def calibration(self) -> Any:
        return self.items


class _Timed:
    """A model on one thread, with the time of each call and of the interpreter within it."""

    def __init__(self, entry: Entry, task: Callable[[Model], object]) -> None:
        self.entry, self._task, self._inside = entry, task, 0.0
        self.seconds: list[float] = []
        self.outside: list[float] = []
        with mock.patch.object(runner, "open_interpreter", self._open):
            self.model = attn_runtime.load(entry.path, threads=1)
            task(self.model)  # warms up, and loads the tokenizer

    def _open(self, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
        interpreter = backends.open_interpreter(*arguments, **keywords)

        def call(*given: Any) -> Any:
            start = time.perf_counter()
            outputs = interpreter(*given)
            self._inside += time.perf_counter() - start
            return outputs

        vars(call)["prepare"] = interpreter.prepare
        return call

    def measure(self) -> None:
        self._inside, start = 0.0, time.perf_counter()
        self._task(self.model)
        self.seconds.append(time.perf_counter() - start)
        self.outside.append(1 - self._inside / self.seconds[-1])


def _race(workload: Workload, task: Callable[[Model], object]) -> list[Row]:
    entries = ours(workload, "float32", ["onnx"], precision="float32", calibration=None)
    entries += ours(workload, "int8")
    racers = [_Timed(entry, task) for entry in entries]
    for _ in range(ROUNDS):  # in turns, so that all meet the same noise
        for racer in racers:
            racer.measure()
    return [
        {
            "workload": workload.name,
            "runtime": one.model.runtime,
            "file": one.entry.name,
            "ms_1": 1e3 * statistics.median(one.seconds),
            "times_float": statistics.median(racers[0].seconds) / statistics.median(one.seconds),
            "percent_outside_interpreter": 100 * statistics.median(one.outside),
        }
        for one in racers
    ]


def tasks() -> list[Row]:
    prose = sentences(longest=40)
    passages = [" ".join(prose[start : start + 3]) for start in range(0, 3 * (PASSAGES + 24), 3)]
    rows = _race(
        _Task(f"rerank {PASSAGES} passages", RERANKER, items=passages[PASSAGES:]),
        lambda model: model.rerank(QUERY, passages[:PASSAGES], truncate=True),
    )
    names = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png", "motorcycle_left.png")
    photos = [files("skimage") / "data" / name for name in names]
    jpeg = str(files("sklearn") / "datasets/images/china.jpg")  # 640 x 427
    return rows + _race(_Task("classify a JPEG", VIT, items=photos), lambda model: model.classify([jpeg]))
