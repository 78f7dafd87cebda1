"""The loop that feeds each token back, and hands out text."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.streams.stream import Stream
from attn_runtime.tasks.generation.stops import Stops
from attn_runtime.tasks.tokenizer import Tokenizer


def tokens_after(
    stream: Stream, prompt: Sequence[int], choose: Callable[[Array], int]
) -> Generator[int, None, None]:
    """Until the context is full. A token is fed only when the one after it is asked for."""
    ids = prompt
    while stream.limit is None or stream.position + len(ids) <= stream.limit:
        ids = [choose(stream.advance({"input_ids": np.array([ids], np.int32)})["logits"][0, -1])]
        yield ids[0]


class Completion(Iterator[str]):
    """The new text, in pieces of whole characters. The model runs only while a piece is being asked for.

    `reason` is None until the text has ended, and then "stop", "max_tokens", "context" or "error".
    """

    def __init__(
        self,
        source: Generator[int, None, None],
        tokenizer: Tokenizer,
        stops: Stops,
        max_tokens: int | None,
        prompt_tokens: int,
        starts_text: bool,
    ) -> None:
        """If it `starts_text`, the space that a tokenizer puts before a first word is left out."""
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []  # the ids written so far, with the one that stopped it
        self.reason: str | None = None
        self._source, self._tokenizer, self._stops, self._max_tokens = source, tokenizer, stops, max_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._unwanted = " " if starts_text and tokenizer.token_format.adds_space else ""
        self._held = ""  # what may be the start of a stop string

    def __next__(self) -> str:
        while self.reason is None:
            # An exception or an interrupt leaves it so, as the text cannot go on with a gap.
            self.reason = "error"
            reason = self._step()
            if reason:
                self._source.close()  # which frees the cache
            end = len(self._held) if reason else self._stops.settled(self._held)
            piece, self._held = self._held[:end], self._held[end:]
            self.reason = reason
            if piece:
                return piece
        raise StopIteration

    def _step(self) -> str | None:
        """Add a token's text to what is held. Returns the reason, if the text ends here."""
        if len(self.tokens) == self._max_tokens:
            return "max_tokens"
        token = next(self._source, None)
        if token is None:
            return "context"
        self.tokens.append(token)
        if token in self._stops.tokens:
            return "stop"
        if text := self._characters.decode(self._tokenizer.bytes_of(token)):
            self._held, self._unwanted = self._held + text.removeprefix(self._unwanted), ""
        if (at := self._stops.first_in(self._held)) is None:
            return None
        self._held = self._held[:at]
        return "stop"
