"""`Model.generate`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from attn_runtime.bundle.generation import Generation
from attn_runtime.errors import AttnError
from attn_runtime.tasks.generation.chat import Chat, Messages
from attn_runtime.tasks.generation.completion import Completion, tokens_after
from attn_runtime.tasks.generation.sampling import Sampler, require_whole
from attn_runtime.tasks.generation.stops import Stops
from attn_runtime.tasks.tokenizer import Tokenizer
from attn_runtime.tasks.tokenizing import Tokenizing


class Generating(Tokenizing):
    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | int | Iterable[str | int] | None = None,
    ) -> Completion:
        """An iterator of the text that continues a string, or that answers a list of messages.

        It is greedy unless given a `temperature`, `top_k` or `top_p`. It ends at one of the model's stop
        tokens or, given messages, the end of its turn; before a string or id of `stop`; after `max_tokens`;
        or when the context is full. The iterator's `reason` then says which.
        """
        task = self.task_of(Generation)
        tokenizer, context = self.tokenizer, self.signature.lengths[-1]
        assert isinstance(tokenizer, Tokenizer)
        require_whole("max_tokens", max_tokens, 0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        stream = self.stream()
        turn_ends: list[int] = []
        if isinstance(prompt, str):
            ids = tokenizer.opening_ids() + tokenizer.ids(prompt, "the prompt")
        else:  # the template writes the special tokens itself
            ids, turn_ends = self._chat.encode(prompt)
        stops = Stops.of(stop, (*task.stop_tokens, *turn_ends), self.signature.inputs[0].limit or 0)
        if not ids and task.start_token is not None:
            ids = [task.start_token]
        if not ids:
            raise AttnError("the prompt is empty, and this model has no token to start from. Give some text.")
        if len(ids) > context:
            what = "prompt" if isinstance(prompt, str) else "conversation"
            raise AttnError(
                f"the prompt has {len(ids)} tokens; this model's context is {context}. Shorten the "
                f"{what}, or export with a larger --seq-len."
            )
        continues = isinstance(prompt, str) and bool(prompt)
        return Completion(
            tokens_after(stream, ids, sampler), tokenizer, stops, max_tokens, len(ids), not continues
        )

    @cached_property
    def _chat(self) -> Chat:
        assert isinstance(self.tokenizer, Tokenizer)
        return Chat(self.task.preprocessor, self.tokenizer)
