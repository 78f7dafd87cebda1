"""Where a text ends."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from attn_runtime.errors import AttnError


@dataclass(frozen=True)
class Stops:
    tokens: frozenset[int]
    strings: tuple[str, ...]

    @classmethod
    def of(cls, given: Any, own_tokens: Iterable[int], vocabulary: int) -> Stops:
        """The caller's strings and ids, or a single one, besides the model's own."""
        is_many = isinstance(given, Iterable) and not isinstance(given, (str, bytes))
        stops = list(given) if is_many else [] if given is None else [given]
        for one in stops:
            is_id = isinstance(one, Integral) and not isinstance(one, bool) and 0 <= int(one) < vocabulary
            if not (is_id or (isinstance(one, str) and one)):
                raise AttnError(
                    f"stop holds {one!r:.40}; expected strings that are not empty, or token ids below "
                    f"{vocabulary}."
                )
        ids = (int(one) for one in stops if not isinstance(one, str))
        return cls(frozenset((*own_tokens, *ids)), tuple(one for one in stops if isinstance(one, str)))

    def first_in(self, text: str) -> int | None:
        """Where the earliest stop string starts."""
        return min((text.find(one) for one in self.strings if one in text), default=None)

    def settled(self, text: str) -> int:
        """How much of a text that holds no stop string cannot become part of one either."""
        longest = max(map(len, self.strings), default=0)
        starts = range(max(len(text) - longest + 1, 0), len(text))
        return next(
            (at for at in starts if any(one.startswith(text[at:]) for one in self.strings)), len(text)
        )
