"""Guess the next tokens from the context: what followed the last time that it ended as it does now."""

from __future__ import annotations

from collections.abc import Sequence

LONGEST_MATCH = 4
# Changing a step's size costs about a step, so drafting starts only once guesses are coming true, and goes
# on through a few that do not.
HITS_TO_START, MISSES_TO_STOP = 3, 4


class Drafter:
    def __init__(self, ids: Sequence[int]) -> None:
        self._ids: list[int] = []
        self._next: dict[tuple[int, ...], int] = {}  # a run of tokens -> the index after its latest use
        self._hits, self._misses = 0, MISSES_TO_STOP
        for token in ids:
            self._append(token)

    def _append(self, token: int) -> None:
        ids = self._ids
        for size in range(1, min(LONGEST_MATCH, len(ids)) + 1):
            self._next[tuple(ids[-size:])] = len(ids)
        ids.append(token)

    def _source(self) -> int:
        """Where to copy from. Without a match, any guess will do to fill the step."""
        runs = (tuple(self._ids[-size:]) for size in range(LONGEST_MATCH, 0, -1))
        return next((self._next[run] for run in runs if run in self._next), len(self._ids) - 1)

    def add(self, token: int) -> None:
        is_hit = self._ids[self._source()] == token
        self._hits = self._hits + 1 if is_hit else 0
        if self._hits >= HITS_TO_START or (is_hit and self._misses < MISSES_TO_STOP):
            self._misses = 0
        elif not is_hit:
            self._misses += 1
        self._append(token)

    def draft(self, count: int) -> list[int]:
        """So many tokens, or none. A copy that reaches the end goes on with its own start."""
        if self._misses >= MISSES_TO_STOP:
            return []
        copied = self._ids[self._source() :][:count]
        return (copied * count)[:count]
