"""Run a model on a list of texts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError
from attn_runtime.interpreters.runner import Runner


class Encoder(Protocol):
    def encode(self, text: str, limit: int, truncate: bool, label: str = ...) -> Arrays:
        """One row of the model's inputs, by name."""


def token_limit(signature: Signature) -> int:
    """The longest length or, for a model with no length axis, the fixed width of its input."""
    return signature.lengths[-1] or signature.shape(signature.inputs[0], 1, ())[-1]


def run_each(runner: Runner, tokenizer: Encoder, texts: Sequence[str], truncate: bool) -> Array:
    """The task's output, [texts, width]."""
    signature = runner.signature
    output = signature.output(runner.task.output)
    if len(output.shape) != 2:
        raise AttnError(
            "this bundle answers for each token, not each text. Use `tokenizer.encode` and `run`."
        )
    if isinstance(texts, str):
        raise AttnError("got one string; expected a list of strings. Write [text].")
    samples = [
        tokenizer.encode(text, token_limit(signature), truncate, label=f"text {number}")
        for number, text in enumerate(texts, 1)
    ]
    rows = [outputs[output.name][0] for outputs in runner.run_all(samples)]
    return np.array(rows, np.float32).reshape(signature.shape(output, len(samples), ()))
