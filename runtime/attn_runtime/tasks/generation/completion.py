"""Hand out a model's tokens as text."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from attn_runtime.tasks.generation.decoding import Decoding
from attn_runtime.tasks.generation.stops import Stops
from attn_runtime.tasks.generation.tools import CallFormat
from attn_runtime.tasks.tokenizer import Tokenizer


class Completion(Iterator[str]):
    """The new text, in pieces of whole characters. The model runs only while a piece is being asked for.

    `reason` is None until the text ends, and then "stop", "tool_calls", "max_tokens", "context" or "error".
    """

    def __init__(
        self,
        decoding: Decoding,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        stops: Stops,
        max_tokens: int | None,
        starts_text: bool,
        calls: CallFormat | None = None,
    ) -> None:
        """If it `starts_text`, the space that a tokenizer puts before a first word is left out."""
        self.prompt_tokens = len(prompt)
        self.tokens: list[int] = []  # the ids written so far, with the one that stopped it
        self.tool_calls: list[dict[str, Any]] = []  # as an assistant's message holds them
        self.reason: str | None = None
        self._decoding, self._source, self._calls = decoding, decoding.tokens_after(prompt), calls
        self._tokenizer, self._stops, self._max_tokens = tokenizer, stops, max_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._unwanted = " " if starts_text and tokenizer.token_format.adds_space else ""
        self._held = ""  # what may be the start of a stop string or of a call

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be read, as an earlier text began with them."""
        return self._decoding.cached_tokens

    def __next__(self) -> str:
        while self.reason is None:
            # An exception or an interrupt leaves it so, as the text cannot go on with a gap.
            self.reason = "error"
            reason = self._step()
            if reason:
                self._source.close()  # which hands its cache on
            if reason == "stop" and self._calls:
                self._held, self.tool_calls = self._calls.split(self._held)
            end = len(self._held) if reason else self._settled()
            piece, self._held = self._held[:end], self._held[end:]
            self.reason = "tool_calls" if self.tool_calls else reason
            if piece:
                return piece
        raise StopIteration

    def _settled(self) -> int:
        end = self._stops.settled(self._held)
        return min(end, self._calls.settled(self._held)) if self._calls else end

    def _step(self) -> str | None:
        """Add a token's text to what is held. Returns the reason, if the text ends here."""
        if self._decoding.is_complete:
            return "stop"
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
