"""A long text as overlapping chunks, each with its embedding."""

from __future__ import annotations

from typing import NamedTuple

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError
from attn_runtime.runner import Runner
from attn_runtime.tasks import items
from attn_runtime.tasks.spans.windows import Document

DEFAULT_TOKENS = 128  # about a paragraph; one vector for more text finds less


class Chunk(NamedTuple):
    text: str
    start: int
    end: int
    embedding: Array


def embed(
    runner: Runner,
    document: Document,
    tokens: int | None,
    overlap: int | None,
    prefix: str,
    normalize: bool,
    progress: items.Progress,
) -> list[Chunk]:
    tokenizer = document.tokenizer
    limit, lead = items.token_limit(runner.signature), tokenizer.ids(prefix, "the prefix")
    tokens = min(DEFAULT_TOKENS, limit) if tokens is None else tokens
    room = tokenizer.room(tokens) - len(lead)
    if room < 1 or tokens > limit:
        raise AttnError(f"got chunks of {tokens} tokens; this model takes {tokens - room + 1} to {limit}.")
    overlap = room // 4 if overlap is None else overlap
    if not 0 <= overlap < room:
        raise AttnError(f"got an overlap of {overlap} tokens; expected 0 to {room - 1} for such chunks.")
    windows = document.windows(room, overlap)
    rows = items.table_of(runner, (tokenizer.framed(lead + window.ids) for window in windows), progress)
    spans = ((window.words[0].start, window.words[-1].end) for window in windows)
    return [
        Chunk(document.text[start:end], start, end, row)
        for (start, end), row in zip(spans, items.unit_rows(rows) if normalize else rows)
    ]
