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
    scores = scores_of(task, output)
    if output.shape[1] == 1 and len(task.labels) == 2:  # the one score is the second label's
        output = scores = np.hstack([1 - scores, scores])
    return [(task.labels[index], float(row[index])) for row, index in zip(scores, output.argmax(1))]
