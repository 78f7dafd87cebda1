"""Run a model on a list of texts, pairs of texts or images."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import islice
from typing import Any, Optional, Protocol

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import workers
from attn_runtime.runner import Runner

IMAGES_AT_ONCE = 16  # prepared images are large
Progress = Optional[workers.Progress]


class Encoder(Protocol):
    def encode(self, text: Any, limit: int, truncate: bool, label: str = ...) -> Arrays:
        """One row of the model's inputs, by name."""


def token_limit(signature: Signature) -> int:
    """The longest length or, for a model with no length axis, the fixed width of its input."""
    return signature.lengths[-1] or signature.shape(signature.inputs[0], 1, ())[-1]


def listed(items: Any, what: str) -> list[Any]:
    if isinstance(items, (str, bytes, os.PathLike)) or not isinstance(items, Iterable):
        raise AttnError(f"got one {type(items).__name__}; expected a list of {what}. Write [item].")
    return list(items)


def outputs_of(
    runner: Runner, samples: Iterable[Arrays], progress: Progress, at_once: int | None = None
) -> list[Array]:
    """The task's output for each sample, without the batch axis."""
    name, waiting = str(runner.task.output), iter(samples)
    rows: list[Array] = []
    while group := list(islice(waiting, at_once)):
        rows += [outputs[name][0] for outputs in runner.run_all(group, progress)]
    return rows


def table_of(
    runner: Runner, samples: Iterable[Arrays], progress: Progress, at_once: int | None = None
) -> Array:
    """The task's output, [samples, width]."""
    output = runner.signature.output(runner.task.output)
    rows = outputs_of(runner, samples, progress, at_once)
    return np.array(rows, np.float32).reshape(runner.signature.shape(output, len(rows), ()))


def unit_rows(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.float32(1e-12))
