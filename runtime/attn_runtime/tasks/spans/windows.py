"""A text of any length, as overlapping windows that a model can take."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from attn_runtime.tasks.spans.words import Word, words_of
from attn_runtime.tasks.tokenizer import Tokenizer


@dataclass(frozen=True)
class Window:
    first: int  # the place of its first token in the whole text
    ids: list[int]
    words: list[Word]  # a word that is longer than a window is in each one that has a part of it


@dataclass(frozen=True)
class Document:
    tokenizer: Tokenizer
    text: str
    ids: list[int]
    words: list[Word]

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, label: str) -> Document:
        ids = tokenizer.ids(text, label)
        return cls(tokenizer, text, ids, words_of(text, tokenizer.pieces(ids), tokenizer.token_format))

    def windows(self, room: int, overlap: int) -> list[Window]:
        """Each has at most `room` tokens, and shares at most `overlap` with the next. Words stay whole."""
        firsts, stops = [word.first for word in self.words], [word.stop for word in self.words]
        edges = sorted({0, *firsts, *stops, len(self.ids)})
        windows, start = [], 0
        while True:
            stop = edges[bisect_right(edges, start + room) - 1]
            stop = stop if stop > start + overlap or stop == len(self.ids) else start + room
            if words := self.words[bisect_right(stops, start) : bisect_left(firsts, stop)]:
                windows.append(Window(start, self.ids[start:stop], words))
            if stop >= len(self.ids):
                return windows
            start = min(edges[bisect_left(edges, stop - overlap)], stop)
