"""The caches of recent texts, so that a prompt which starts as one of them reads only what is new."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError
from attn_runtime.streams.stream import Stream

MAX_KEPT = 8
MIN_SHARED = 8  # tokens; fewer are read faster than a cache is copied


@dataclass(eq=False)
class Context:
    """A stream, and the ids that it was fed. After an interrupt, its position says how many it took."""

    stream: Stream
    ids: list[int]
    prompt: tuple[Sequence[int], Array] | None = None  # the last one that it read, and the logits after it

    def shared_with(self, prompt: Sequence[int]) -> int:
        is_repeat = self.prompt is not None and self.prompt[0] == prompt
        most = min(self.stream.position, len(prompt) if is_repeat else len(prompt) - 1)  # for its logits
        return next((at for at in range(most) if self.ids[at] != prompt[at]), most)


class Prefixes:
    """They hold at most one context's tokens in all.

    There is no lock, as the garbage collector may give one back at any moment. Whoever removes one from the
    list owns it.
    """

    def __init__(self, open_stream: Callable[[], Stream], most_tokens: int) -> None:
        self._open_stream, self._most_tokens = open_stream, most_tokens
        self._kept: list[Context] = []  # the longest unused first

    def take(self, prompt: Sequence[int]) -> Context:
        """With as much of the prompt's start as any has."""
        shared = {one: one.shared_with(prompt) for one in self._kept.copy()}
        for context in sorted(shared, key=lambda one: -shared[one]):
            if shared[context] < MIN_SHARED:
                break
            try:
                self._kept.remove(context)
            except ValueError:  # another thread was quicker
                continue
            # Counted again, as another thread may have used it and given it back in between.
            if found := self._cut(context, context.shared_with(prompt)):
                return found
        return self.new()

    def new(self) -> Context:
        return Context(self._open_stream(), [])

    def _cut(self, context: Context, shared: int) -> Context | None:
        """A text that mostly differs, such as another talk with the same system prompt, keeps its cache."""
        surplus = context.stream.position - shared
        if surplus > shared:
            own = Context(context.stream.copy(), list(context.ids), context.prompt)
            self.give_back(context)
            context = own
        with suppress(AttnError):  # a sliding window has dropped what it would go back to
            context.stream.trim(surplus)
            return context
        return None

    def give_back(self, context: Context) -> None:
        if context.stream.position >= MIN_SHARED:
            self._kept.append(context)
        while (
            len(self._kept) > MAX_KEPT or sum(one.stream.position for one in self._kept) > self._most_tokens
        ):
            del self._kept[:1]
