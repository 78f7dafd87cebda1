"""Run a model on a list of texts, pairs of texts or images."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import islice
from typing import Any, Optional

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.bundle.task import Images
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import workers
from attn_runtime.runner import Runner
from attn_runtime.tasks import images
from attn_runtime.tasks.tokenizer import Tokenizer
from attn_runtime.tasks.vectorizer import Vectorizer

IMAGES_AT_ONCE = 16  # prepared images are large
Progress = Optional[workers.Progress]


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


def text_table(
    runner: Runner,
    tokenizer: Tokenizer | Vectorizer,
    texts: Iterable[Any],
    truncate: bool,
    progress: Progress,
) -> Array:
    limit, numbered = token_limit(runner.signature), enumerate(listed(texts, "strings"), 1)
    samples = (tokenizer.encode(text, limit, truncate, f"text {at}") for at, text in numbered)
    return table_of(runner, samples, progress)


def image_table(runner: Runner, settings: Images, given: Iterable[Any], progress: Progress) -> Array:
    if isinstance(given, np.ndarray) and given.ndim < 4 and (given.ndim < 3 or given.shape[2] <= 4):
        raise AttnError(f"got one picture {list(given.shape)}; expected a list of them. Write [item].")
    spec, numbered = runner.signature.inputs[0], enumerate(listed(given, "images"), 1)
    samples = ({spec.name: images.prepare(settings, spec, one, f"image {at}")} for at, one in numbered)
    return table_of(runner, samples, progress, IMAGES_AT_ONCE)


def unit_rows(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.float32(1e-12))
