"""Named entities: a label for each word, joined into spans."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.task import Classification
from attn_runtime.runner import Runner
from attn_runtime.tasks import items, labels
from attn_runtime.tasks.spans.windows import Document
from attn_runtime.tasks.spans.words import Word

OUTSIDE = "O"
# The prefixes of the BIO scheme, and what they and those of BIOES and BILOU do to an entity.
_BIO = ("B-", "I-")
_OPENING, _CLOSING = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")


class Entity(NamedTuple):
    text: str
    label: str
    start: int
    end: int
    score: float


def find(runner: Runner, task: Classification, document: Document, progress: items.Progress) -> list[Entity]:
    tokenizer = document.tokenizer
    room = max(tokenizer.room(items.token_limit(runner.signature)), 1)
    windows = document.windows(room, room // 4)
    outputs = items.outputs_of(runner, (tokenizer.framed(window.ids) for window in windows), progress)
    # A word is labelled by its first token, in the window that shows most of the text on both sides of it.
    best: dict[Word, tuple[int, Array]] = {}
    for window, output in zip(windows, outputs):
        rows = output[tokenizer.last_text_at(window.ids)]
        for word in window.words:
            at = word.first - window.first
            margin = min(at, len(rows) - 1 - at)
            if margin >= 0 and (word not in best or margin > best[word][0]):
                best[word] = (margin, rows[at])
    words = sorted(best)
    tags = labels.best(task, np.reshape([best[word][1] for word in words], (-1, len(task.labels))))
    return list(joined(document.text, words, tags, task.labels))


def joined(
    text: str, words: Sequence[Word], tags: Sequence[tuple[str, float]], names: Sequence[str]
) -> Iterator[Entity]:
    """`names` are all the model's labels. If they follow no scheme, then one such as E-MAIL has no prefix."""
    has_scheme = any(name.startswith(_BIO) for name in names)
    groups: list[tuple[str, list[int]]] = []
    is_open = False
    for index, (tag, _) in enumerate(tags):
        prefix = tag[:2] if has_scheme and tag.startswith(_BIO + _OPENING + _CLOSING) else ""
        label = tag.removeprefix(prefix)
        if not is_open or prefix in _OPENING or label != groups[-1][0]:
            groups.append((label, []))
        groups[-1][1].append(index)
        is_open = prefix not in _CLOSING
    for label, own in groups:
        if label != OUTSIDE:
            start, end = words[own[0]].start, words[own[-1]].end
            yield Entity(text[start:end], label, start, end, sum(tags[one][1] for one in own) / len(own))
