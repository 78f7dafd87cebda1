"""From a classifier's output to labels and scores."""

from __future__ import annotations

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.task import Classification


def scores_of(task: Classification, output: Array) -> Array:
    logits = output.astype(np.float64)
    if task.scoring == "softmax":
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    return 0.5 + 0.5 * np.tanh(logits / 2) if task.scoring == "sigmoid" else logits  # tanh cannot overflow


def best(task: Classification, output: Array) -> list[tuple[str, float]]:
    rows = zip(scores_of(task, output), output.argmax(1))
    return [(task.labels[index], float(scores[index])) for scores, index in rows]
