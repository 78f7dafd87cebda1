"""From a prompt or a conversation to its completion."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from attn_runtime.bundle.generation import Generation
from attn_runtime.device import system
from attn_runtime.errors import AttnError, ContextOverflowError
from attn_runtime.runner import Runner
from attn_runtime.tasks.generation.chat import Chat, ChatOptions, Encoded, Messages
from attn_runtime.tasks.generation.completion import Completion
from attn_runtime.tasks.generation.decoding import Decoding
from attn_runtime.tasks.generation.prefixes import Prefixes
from attn_runtime.tasks.generation.sampling import Sampler, require_whole
from attn_runtime.tasks.generation.schema import Vocabulary
from attn_runtime.tasks.generation.stops import Stops
from attn_runtime.tasks.tokenizer import Tokenizer


class TextGenerator:
    """`Model.generate` explains the arguments."""

    def __init__(self, runner: Runner, task: Generation, tokenizer: Tokenizer) -> None:
        self._task, self._tokenizer = task, tokenizer
        self._most_drafts = runner.step_runner().outputs_at_once - 1
        if "int4" in runner.variant.sites.values() and not system.describe().dot_product:
            self._most_drafts = min(self._most_drafts, 2)  # on AVX2, a fourth row doubles the products' time
        self._context, self._size = runner.signature.lengths[-1], runner.signature.inputs[0].limit or 0
        self._prefixes = Prefixes(runner.stream, self._context)

    def encode(self, prompt: str | Messages, options: ChatOptions) -> Encoded:
        if not isinstance(prompt, str):  # the template writes the special tokens itself
            return self._chat.encode(prompt, options)
        if given := [name for name, value in options._asdict().items() if value]:
            raise AttnError(
                f"{given[0]} is for a list of messages, and the prompt is a string. Give messages."
            )
        ids = self._tokenizer.opening_ids() + self._tokenizer.ids(prompt, "the prompt")
        return Encoded(ids or [one for one in [self._task.start_token] if one is not None], [])

    def generate(
        self,
        prompt: str | Messages,
        options: ChatOptions,
        sampler: Sampler,
        max_tokens: int | None,
        stop: Any,
        schema: Any,
        drafts: bool,
    ) -> Completion:
        require_whole("max_tokens", max_tokens, 0)
        rivals = {
            "stop": stop,
            "tools": options.tools,
            "a message to continue": options.continue_final_message,
        }
        if schema is not None and (given := [name for name, value in rivals.items() if value]):
            raise AttnError(f"got a schema and {given[0]}, which would break its JSON. Give one of the two.")
        ids, turn_ends, calls = self.encode(prompt, options)
        stops = Stops.of(stop, (*self._task.stop_tokens, *turn_ends), self._size)
        if not ids:
            raise AttnError("the prompt is empty, and this model has no token to start from. Give some text.")
        if len(ids) > self._context:
            raise ContextOverflowError(
                len(ids), self._context, "prompt" if isinstance(prompt, str) else "conversation"
            )
        constraint = None if schema is None else self._vocabulary.constraint(schema, stops.tokens)
        decoding = Decoding(self._prefixes, sampler, constraint, self._most_drafts if drafts else 0)
        starts_text = not (prompt if isinstance(prompt, str) else options.continue_final_message)
        return Completion(decoding, ids, self._tokenizer, stops, max_tokens, starts_text, calls)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._task.preprocessor, self._tokenizer)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._size)
