"""The loop that feeds each token back."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.tasks.generation.drafts import Drafter
from attn_runtime.tasks.generation.prefixes import Context, Prefixes
from attn_runtime.tasks.generation.sampling import Sampler
from attn_runtime.tasks.generation.schema import Constraint


def _logits(context: Context, ids: Sequence[int], every: bool) -> Array:
    """[positions, vocabulary], after `every` one of these ids or the last."""
    stream = context.stream
    context.ids[stream.position :] = ids
    return (stream.feed if every else stream.advance)({"input_ids": np.array([ids], np.int32)})["logits"][0]


class Decoding:
    """A token is fed only when the one after it is asked for.

    Up to `drafts` guessed tokens are fed with it. Each token is still chosen from the model's own logits, and
    a guess only saves a step if it is that very token, so the text's distribution does not change.
    """

    def __init__(
        self, prefixes: Prefixes, sampler: Sampler, constraint: Constraint | None, drafts: int
    ) -> None:
        self._prefixes, self._sampler, self._constraint, self._drafts = prefixes, sampler, constraint, drafts
        self.cached_tokens = 0  # of the prompt, once it has been read

    @property
    def is_complete(self) -> bool:
        return bool(self._constraint and self._constraint.is_complete)

    def _choose(self, logits: Array) -> int:
        constraint = self._constraint
        token = self._sampler(constraint.masked(logits) if constraint else logits)
        if constraint:
            constraint.add(token)
        return token

    def tokens_after(self, prompt: Sequence[int]) -> Generator[int, None, None]:
        """Until the context is full."""
        # A kept cache was rounded in other steps, which int8 can turn into another token. A seed must repeat.
        context = self._prefixes.new() if self._sampler.is_seeded else self._prefixes.take(prompt)
        stream, drafter = context.stream, Drafter(prompt) if self._drafts else None
        self.cached_tokens, limit = stream.position, stream.limit or 0
        self._sampler.note(prompt)
        try:
            if context.prompt is None or stream.position < len(prompt):
                context.prompt = None
                context.prompt = prompt, _logits(context, prompt[stream.position :], every=False)
            rows = context.prompt[1]
            draft: list[int] = []
            while True:
                for accepted, logits in enumerate(rows):
                    yield (token := self._choose(logits))
                    if drafter:
                        drafter.add(token)
                    if draft[accepted : accepted + 1] != [token]:
                        break
                stream.trim(len(draft) - accepted)
                if stream.position == limit:
                    return
                draft = drafter.draft(min(self._drafts, limit - stream.position - 1)) if drafter else []
                rows = _logits(context, [token, *draft], every=True)
        finally:
            self._prefixes.give_back(context)
