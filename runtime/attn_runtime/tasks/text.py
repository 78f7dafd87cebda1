"""Run a model on a list of texts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError
from attn_runtime.interpreters.runner import Runner
from attn_runtime.tasks.tokenizer import Tokenizer


def run_each(runner: Runner, tokenizer: Tokenizer, texts: Sequence[str], truncate: bool) -> Array:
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
        tokenizer.encode(text, signature.lengths[-1], truncate, label=f"text {number}")
        for number, text in enumerate(texts, 1)
    ]
    rows = [outputs[output.name][0] for outputs in runner.run_all(samples)]
    return np.array(rows, np.float32).reshape(signature.shape(output, len(samples), ()))
