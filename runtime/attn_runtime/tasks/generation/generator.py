"""From a prompt or a conversation to its completion."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from attn_runtime.bundle.generation import Generation
from attn_runtime.errors import AttnError
from attn_runtime.runner import Runner
from attn_runtime.tasks.generation.chat import Chat, Messages
from attn_runtime.tasks.generation.completion import Completion, tokens_after
from attn_runtime.tasks.generation.sampling import Sampler, require_whole
from attn_runtime.tasks.generation.stops import Stops
from attn_runtime.tasks.tokenizer import Tokenizer


class TextGenerator:
    def __init__(self, runner: Runner, task: Generation, tokenizer: Tokenizer) -> None:
        self._runner, self._task, self._tokenizer = runner, task, tokenizer

    def generate(
        self, prompt: str | Messages, sampler: Sampler, max_tokens: int | None, stop: Any
    ) -> Completion:
        """`Model.generate` explains the arguments."""
        task, tokenizer, signature = self._task, self._tokenizer, self._runner.signature
        require_whole("max_tokens", max_tokens, 0)
        stream, context = self._runner.stream(), signature.lengths[-1]
        turn_ends: list[int] = []
        if isinstance(prompt, str):
            ids = tokenizer.opening_ids() + tokenizer.ids(prompt, "the prompt")
        else:  # the template writes the special tokens itself
            ids, turn_ends = self._chat.encode(prompt)
        stops = Stops.of(stop, (*task.stop_tokens, *turn_ends), signature.inputs[0].limit or 0)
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
        starts_text = not (isinstance(prompt, str) and prompt)
        return Completion(
            tokens_after(stream, ids, sampler), tokenizer, stops, max_tokens, len(ids), starts_text
        )

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._task.preprocessor, self._tokenizer)
