"""Split words by a Unigram vocabulary, as XLM-RoBERTa has, in a quarter of the library's memory.

tokenizers builds a trie of the pieces, which takes 300 MB for 250,000 of them. So it gets only their
characters. It still normalizes a text and finds its words and added tokens; the pieces are chosen here.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from itertools import groupby
from typing import Any

SPACE_MARK = "\u2581"  # SentencePiece's, which starts each word
UNKNOWN_PENALTY = 10.0  # an unknown character scores this much under the rarest piece, as in SentencePiece
_UNKNOWN = "\uffff"  # no character, so it can stand for those that no piece has


class Unigram:
    def __init__(self, fields: dict[str, Any]) -> None:
        """Takes the vocabulary out of a tokenizer's definition, and leaves its characters there."""
        vocabulary, added = fields["model"]["vocab"], fields.get("added_tokens", [])
        self._pieces: list[str] = [piece for piece, _ in vocabulary]
        self._scores = array("d", (score for _, score in vocabulary))
        self._unknown_id, self._unknown_score = fields["model"]["unk_id"], min(self._scores) - UNKNOWN_PENALTY
        self._characters = [_UNKNOWN, *sorted({SPACE_MARK}.union(*self._pieces) - {_UNKNOWN})]
        self._added = [token["id"] for token in added]  # the library numbers them after the characters
        self._added_pieces = {token["id"]: token["content"] for token in added}
        fields["added_tokens"] = [one | {"id": at} for at, one in enumerate(added, len(self._characters))]
        fields["model"] = {"type": "Unigram", "unk_id": 0, "vocab": [[one, 0.0] for one in self._characters]}
        del vocabulary  # before the table is made, which can then use its memory
        self._ids = {piece: at for at, piece in enumerate(self._pieces)}
        self._longest = max(map(len, self._pieces))

    def id_to_token(self, token_id: int) -> str | None:
        return self._pieces[token_id] if token_id < len(self._pieces) else self._added_pieces.get(token_id)

    def merge(self, character_ids: Iterable[int]) -> list[int]:
        """The library's ids of characters and added tokens -> the vocabulary's ids."""
        ids, first_added = [], len(self._characters)
        for is_added, run in groupby(character_ids, lambda one: one >= first_added):
            if is_added:
                ids += [self._added[one - first_added] for one in run]
                continue
            for word in "".join(map(self._characters.__getitem__, run)).split(SPACE_MARK)[1:]:
                ids += self._split(SPACE_MARK + word)
        return ids

    def _split(self, word: str) -> list[int]:
        """The pieces whose scores have the highest sum, by Viterbi's algorithm. Earlier starts win ties."""
        best = [
            (0.0, 0, 0),
            *[(-math.inf, 0, 0)] * len(word),
        ]  # by end: the sum, the last piece's start and id
        for start in range(len(word)):
            before = best[start][0]
            if word[start] not in self._ids and before + self._unknown_score > best[start + 1][0]:
                best[start + 1] = before + self._unknown_score, start, self._unknown_id
            for end in range(start + 1, min(start + self._longest, len(word)) + 1):
                piece = self._ids.get(word[start:end])
                if piece is not None and before + self._scores[piece] > best[end][0]:
                    best[end] = before + self._scores[piece], start, piece
        ids: list[int] = []
        end = len(word)
        while end:
            _, end, piece = best[end]
            if piece != self._unknown_id or ids[-1:] != [piece]:  # a run of unknown characters is one token
                ids.append(piece)
        return ids[::-1]
