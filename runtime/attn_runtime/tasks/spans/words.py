"""Find a text's tokens in the text, and group them into words.

tokenizers 1.0 reports no offsets. So the tokens and the text are both reduced to what no normalizer
changes, and matched in order. That gives one result on every release.
"""

from __future__ import annotations

import string
import unicodedata
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from attn_runtime.tasks.tokenizer import TokenFormat, byte_level_bytes
from attn_runtime.tasks.unigram import SPACE_MARK

_LOOK_AHEAD = 10_000  # characters that a run of unknown tokens may cover
_LONGEST_WORD = 100  # tokens; every chunk that has a part of a word holds all of its text
_IDEOGRAPHS = ((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2FA1F))
_UNSPACED = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), *_IDEOGRAPHS)


class Word(NamedTuple):
    first: int  # tokens
    stop: int
    start: int  # characters
    end: int


@lru_cache(maxsize=4096)
def _folded(character: str) -> str:
    """Without case, accents, spaces and control characters."""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    kinds = ((one, unicodedata.category(one)) for one in plain if one != "\ufffd")
    # Unassigned characters stay: they may be emoji that are newer than this Python.
    return "".join(one for one, kind in kinds if kind[0] != "Z" and kind not in ("Mn", "Cc", "Cf", "Co"))


def _within(character: str, blocks: Sequence[tuple[int, int]]) -> bool:
    return any(low <= ord(character) <= high for low, high in blocks)


def _ends_a_word(character: str, form: TokenFormat) -> bool:
    if character.isspace() or not form.continuation:
        return character.isspace()
    is_punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return is_punctuation or (form.splits_ideographs and _within(character, _IDEOGRAPHS))


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _within(character, _UNSPACED)


def _decoded(pieces: Sequence[str]) -> Iterator[str]:
    """Byte-level pieces as text. A character goes to the piece that holds its first byte."""
    encoded = list(map(byte_level_bytes, pieces))
    whole, at = b"".join(encoded), 0
    for piece in encoded:
        edges = [at, at + len(piece)]
        for side in (0, 1):
            while edges[side] < len(whole) and whole[edges[side]] & 0xC0 == 0x80:
                edges[side] += 1
        yield whole[edges[0] : edges[1]].decode(errors="ignore")
        at += len(piece)


class _Matcher:
    """A cursor in the folded text."""

    def __init__(self, text: str) -> None:
        parts = list(map(_folded, text))
        self.text, self.folded, self.at = text, "".join(parts), 0
        self.owners = [index for index, part in enumerate(parts) for _ in part]

    def take(self, stop: int) -> tuple[int, int] | None:
        start, self.at = self.at, min(stop, len(self.folded))
        if start >= self.at:
            return None
        end = self.owners[self.at - 1] + 1
        while end < len(self.text) and unicodedata.category(self.text[end]) == "Mn":
            end += 1
        return self.owners[start], end

    def end_of_word(self, form: TokenFormat, limit: int) -> int:
        """It looks no further than `limit`, as a text without spaces is one word."""
        stop = min(self.at + 1, limit)
        while stop < limit:
            left, right = self.owners[stop - 1], self.owners[stop]
            between = self.text[left : right + 1]
            if left != right and any(_ends_a_word(one, form) for one in between):
                break
            stop += 1
        return stop

    def next_place(self, wanted: str | None) -> int:
        if wanted is None:
            return len(self.folded)
        return max(self.folded.find(wanted, self.at, self.at + _LOOK_AHEAD), self.at)


def _spans(text: str, plain: Sequence[str], form: TokenFormat) -> Iterator[tuple[int, int] | None]:
    """Each token's characters, or None if it has none of its own."""
    if not (form.continuation or form.is_byte_level):
        text, plain = text.replace(SPACE_MARK, " "), [piece.replace(SPACE_MARK, " ") for piece in plain]
    matcher = _Matcher(text)
    folded = ["".join(map(_folded, piece)) for piece in plain]
    known = [at for at, piece in enumerate(plain) if folded[at] and piece != form.unknown]
    for index, wanted in enumerate(folded):
        if matcher.folded.startswith(wanted, matcher.at):
            yield matcher.take(matcher.at + len(wanted))
        elif plain[index] != form.unknown:  # the normalizer dropped or replaced something
            matcher.at = matcher.next_place(wanted)
            yield (
                matcher.take(matcher.at + len(wanted))
                if matcher.folded.startswith(wanted, matcher.at)
                else None
            )
        elif form.continuation:  # WordPiece's unknown token stands for one whole word
            yield matcher.take(matcher.end_of_word(form, len(matcher.folded)))
        else:  # and SentencePiece's for a run of characters
            following = bisect(known, index)
            stop = matcher.next_place(folded[known[following]] if following < len(known) else None)
            yield matcher.take(matcher.end_of_word(form, stop))


def words_of(text: str, pieces: Sequence[str], form: TokenFormat) -> list[Word]:
    """`pieces` are the text's tokens, as the vocabulary writes them. Tokens of white space are in no word."""
    mark = form.continuation
    plain = list(_decoded(pieces)) if form.is_byte_level else [one.removeprefix(mark) for one in pieces]
    words: list[Word] = []
    for index, span in enumerate(_spans(text, plain, form)):
        last = words[-1] if words and words[-1].stop == index < words[-1].first + _LONGEST_WORD else None
        if span is None:  # white space, an accent, or the later bytes of a character
            if last and not (plain[index].isspace() or SPACE_MARK in plain[index]):
                words[-1] = last._replace(stop=index + 1)
        elif last and (plain[index] != pieces[index] if mark else _continues(text, last, span[0])):
            words[-1] = last._replace(stop=index + 1, end=span[1])
        else:
            has_space = index > 0 and pieces[index - 1] == SPACE_MARK  # which is then the word's first token
            words.append(Word(index - 1 if has_space else index, index + 1, *span))
    return words


def _continues(text: str, word: Word, start: int) -> bool:
    return start < word.end or (start == word.end and _is_letter(text[start - 1]) and _is_letter(text[start]))
