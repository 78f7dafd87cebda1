"""Extractive question answering: the likeliest span of a context."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError
from attn_runtime.runner import Runner
from attn_runtime.tasks import items
from attn_runtime.tasks.spans.windows import Document, Window

# What SQuAD models are trained and scored with.
WINDOW_TOKENS, OVERLAP_TOKENS, MAX_ANSWER_TOKENS = 384, 128, 30


class Answer(NamedTuple):
    text: str
    start: int
    end: int
    score: float


def find(runner: Runner, question: str, context: Document, progress: items.Progress) -> Answer:
    tokenizer = context.tokenizer
    asked = tokenizer.ids(question, "the question")
    for name, is_empty in (("question", not question.strip()), ("context", not context.words)):
        if is_empty:
            raise AttnError(f"the {name} is empty; expected a question, and a text that holds its answer.")
    room = tokenizer.room(min(items.token_limit(runner.signature), WINDOW_TOKENS), texts=2)
    if len(asked) > room // 2:
        raise AttnError(
            f"the question has {len(asked)} tokens; this model takes at most {room // 2}, to leave room for "
            "the context. Shorten it, and check that the question comes first."
        )
    room -= len(asked)
    windows = context.windows(room, min(OVERLAP_TOKENS, room // 2))
    outputs = items.outputs_of(runner, (tokenizer.framed(asked, window.ids) for window in windows), progress)
    spans = (
        _best_span(window, logits[0], logits[tokenizer.last_text_at(asked, window.ids)])
        for window, logits in zip(windows, outputs)
    )
    score, start, end = max(spans, key=lambda span: span[0])
    return Answer(context.text[start:end], start, end, score)


def _best_span(window: Window, no_answer: Array, logits: Array) -> tuple[float, int, int]:
    """The probability, and the characters of the words that the span touches. `logits` is [tokens, 2]."""
    # The first token takes the probability in a window that has no answer, so that windows can be compared.
    logits = logits.astype(np.float64)
    logs = logits - np.logaddexp(np.logaddexp.reduce(logits, axis=0), no_answer)
    owners = np.full(len(logits), -1)
    for index, word in enumerate(window.words):
        owners[max(word.first - window.first, 0) : word.stop - window.first] = index
    logs[owners < 0] = -np.inf
    ends = np.minimum(np.arange(len(logs))[:, None] + np.arange(MAX_ANSWER_TOKENS), len(logs) - 1)
    joint = logs[:, :1] + logs[ends, 1]  # [first token, length]
    first, more = divmod(int(joint.argmax()), MAX_ANSWER_TOKENS)
    start, end = window.words[owners[first]].start, window.words[owners[ends[first, more]]].end
    return float(np.exp(joint[first, more])), start, end
