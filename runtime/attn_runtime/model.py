"""A loaded bundle."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.generation import Generation
from attn_runtime.bundle.manifest import TOKENIZER_FILE, Variant
from attn_runtime.bundle.signature import Role
from attn_runtime.bundle.task import Answering, Classification, Embedding, Images, Preprocessor, Task, Text
from attn_runtime.bundle.transcription import Transcription
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import preferences
from attn_runtime.runner import Runner
from attn_runtime.streams.stream import Stream
from attn_runtime.tasks import items, labels, raw
from attn_runtime.tasks.generation.chat import ChatOptions, Messages
from attn_runtime.tasks.generation.completion import Completion
from attn_runtime.tasks.generation.generator import TextGenerator
from attn_runtime.tasks.generation.sampling import Sampler
from attn_runtime.tasks.items import Progress
from attn_runtime.tasks.spans import answers, chunks, entities
from attn_runtime.tasks.spans.windows import Document
from attn_runtime.tasks.speech.transcriber import Transcriber, Transcript
from attn_runtime.tasks.tokenizer import Tokenizer, require_text
from attn_runtime.tasks.vectorizer import Vectorizer

Kind = TypeVar("Kind", bound=Task)


class Model:
    """One model file of a bundle, with a method for each task. Any number of threads may call it.

    A text past the longest length is an error unless `truncate`. `progress` is told of each few inputs done.
    """

    def __init__(self, bundle: Bundle, variant: Variant, runtime: str | None, threads: int) -> None:
        self.bundle, self.variant, self.threads = bundle, variant, threads
        self.signature, self.task = bundle.manifest.signature, bundle.manifest.task
        preprocess = partial(raw.preprocess, self.signature, self.task.preprocessor)
        self.runner = Runner(bundle, variant, runtime, threads, preprocess)
        self.runtime = self.runner.runtime

    def run(self, given: Any) -> Arrays:
        """Map inputs by name (or one bare array) with any number of rows to outputs by name."""
        return self.runner.run(given)

    def run_all(self, samples: Sequence[Arrays], progress: Progress = None) -> list[Arrays]:
        """`run` on each sample, in order. They may differ in length."""
        return self.runner.run_all(samples, progress)

    def stream(self, given: Any = None, *, window: int | None = None) -> Stream:
        """Start a sequence. `given` holds the model's other inputs, if it has any that come whole.

        With a `window`, the stream never fills, and forgets what is further back than that.
        """
        return self.runner.stream(given, window)

    def embed(
        self,
        texts: Iterable[Any],
        *,
        truncate: bool = False,
        normalize: bool = False,
        progress: Progress = None,
    ) -> Array:
        """Embeddings [items, width] of texts or images. `normalize` scales each to length 1."""
        self._require("embed")
        rows = self._table(texts, truncate, progress)
        return items.unit_rows(rows) if normalize else rows

    def embed_chunks(
        self,
        text: str,
        *,
        tokens: int | None = None,
        overlap: int | None = None,
        prefix: str = "",
        normalize: bool = False,
        progress: Progress = None,
    ) -> list[chunks.Chunk]:
        """Cut a text of any length into overlapping chunks, and embed each with `prefix` before it."""
        self._require("embed_chunks")
        document = self._document(text, "the text")
        return chunks.embed(self.runner, document, tokens, overlap, prefix, normalize, progress)

    def classify(
        self, texts: Iterable[Any], *, truncate: bool = False, progress: Progress = None
    ) -> list[tuple[str, float]]:
        """The likeliest label, and its score, of each text, pair of texts, image or row of an array."""
        self._require("classify")
        return labels.best(self.task_of(Classification), self._table(texts, truncate, progress))

    def rerank(
        self, query: str, texts: Iterable[str], *, truncate: bool = False, progress: Progress = None
    ) -> list[tuple[int, float]]:
        """Each text's index and logit, best first."""
        self._require("rerank")
        require_text(query, "the query")
        pairs = [(query, text) for text in items.listed(texts, "strings")]
        scores = self._table(pairs, truncate, progress)[:, 0].tolist()
        return sorted(enumerate(scores), key=lambda item: -item[1])

    def entities(self, text: str, *, progress: Progress = None) -> list[entities.Entity]:
        """The named entities in a text of any length, in order."""
        self._require("entities")
        document = self._document(text, "the text")
        return entities.find(self.runner, self.task_of(Classification), document, progress)

    def answer(self, question: str, context: str, *, progress: Progress = None) -> answers.Answer:
        """The span of a context of any length that best answers the question."""
        self._require("answer")
        return answers.find(self.runner, question, self._document(context, "the context"), progress)

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        checkpoint_sampling: bool = False,
        seed: int | None = None,
        stop: str | int | Iterable[str | int] | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        drafts: bool = True,
    ) -> Completion:
        """An iterator of the text that continues a string, or that answers a list of messages.

        It is greedy unless given a `temperature`, `top_k`, `top_p` or `min_p`, or the `checkpoint_sampling`.
        It ends at one of the model's stop tokens or, given messages, the end of its turn; before a string or
        id of `stop`; when it fills a JSON `schema`; after `max_tokens`; or when the context is full. The
        iterator's `reason` then says which, and its `tool_calls` holds any calls of the `tools`.
        """
        generator, own = self._generator, self.task_of(Generation).sampling if checkpoint_sampling else {}
        if own is None:
            raise AttnError(
                "this bundle does not record its checkpoint's sampling settings. Export it again."
            )
        asked = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
        }
        settings: dict[str, Any] = own | {name: value for name, value in asked.items() if value is not None}
        options = ChatOptions(tools, template_options, continue_final_message)
        return generator.generate(
            prompt, options, Sampler(seed=seed, **settings), max_tokens, stop, schema, drafts
        )

    def count_tokens(
        self,
        prompt: str | Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> int:
        """How much of the context a prompt of `generate` takes."""
        return len(
            self._generator.encode(prompt, ChatOptions(tools, template_options, continue_final_message)).ids
        )

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        translate: bool | None = None,
        timestamps: bool | None = None,
        vad: bool = True,
        sample_rate: float | None = None,
        progress: Progress = None,
    ) -> Transcript:
        """What is said in an audio file, or in an array [samples] or [samples, channels], of any length.

        `language` is a code such as "de", and is detected if left out. `translate` writes English. Without
        `timestamps`, each window is one segment. All three default to what the checkpoint was made for.
        Without `vad`, the voice detector, all sound goes to the model.
        `sample_rate` is an array's, by default the model's own. `progress` is told of each few seconds done.
        """
        return self._transcriber.transcribe(
            audio, sample_rate, language, translate, timestamps, vad, progress
        )

    @cached_property
    def tokenizer(self) -> Tokenizer | Vectorizer:
        settings = self.task.preprocessor
        if not isinstance(settings, Text):
            takes = "images, or arrays to `run`" if isinstance(settings, Images) else "arrays to `run`"
            raise AttnError(f"this bundle has no tokenizer, so it cannot take text. Pass {takes}.")
        definition = self.bundle.read(TOKENIZER_FILE).decode()
        if settings.scheme == "keras":
            return Vectorizer(definition)
        return Tokenizer(
            definition, settings, any(one.role is Role.SEGMENTS for one in self.signature.inputs)
        )

    @cached_property
    def methods(self) -> tuple[str, ...]:
        """The names of the task methods that suit this bundle."""
        task, settings = self.task, self.task.preprocessor
        if isinstance(task, Embedding):
            return ("embed",) if isinstance(settings, Images) else ("embed", "embed_chunks")
        if isinstance(task, Classification):
            if len(self.signature.output(task.output).shape) > 2:
                return ("entities",)
            takes_pairs = isinstance(settings, Text) and settings.pairs != "refused"
            return ("rerank", "classify") if takes_pairs and len(task.labels) == 1 else ("classify",)
        if isinstance(task, Generation):
            return ("generate",) if isinstance(settings, Text) else ()
        if isinstance(task, Transcription):
            return ("transcribe",)
        return ("answer",) if isinstance(task, Answering) else ()

    def task_of(self, kind: type[Kind]) -> Kind:
        if not isinstance(self.task, kind):
            raise AttnError(
                f"this bundle's task is {self.task.kind}, not {kind.kind}. Use `run` for raw outputs."
            )
        return self.task

    @cached_property
    def _generator(self) -> TextGenerator:
        task, tokenizer = self.task_of(Generation), self.tokenizer
        assert isinstance(tokenizer, Tokenizer)
        return TextGenerator(self.runner, task, tokenizer)

    @cached_property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self.runner)

    def _document(self, text: str, label: str) -> Document:
        if not isinstance(self.tokenizer, Tokenizer):
            raise AttnError(
                "this bundle's TextVectorization cannot say where its tokens are in a text. "
                "Use `tokenizer.encode` and `run`."
            )
        return Document.of(self.tokenizer, text, label)

    def _require(self, method: str) -> None:
        if method not in self.methods:
            others = "".join(f"`{name}`, or " for name in self.methods)
            raise AttnError(
                f"`{method}` does not suit this bundle, whose task is {self.task.kind}. "
                f"Use {others}`run` for raw outputs."
            )

    def _table(self, given: Iterable[Any], truncate: bool, progress: Progress) -> Array:
        """The task's output for each of a list of texts or images, or for each row of an array."""
        settings = self.task.preprocessor
        if type(settings) is Preprocessor:  # it takes only arrays
            return self.run(given)[str(self.task.output)]
        if isinstance(settings, Images):
            return items.image_table(self.runner, settings, given, progress)
        return items.text_table(self.runner, self.tokenizer, given, truncate, progress)


def load(
    bundle: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    threads: int | None = None,
    variant: str | None = None,
) -> Model:
    """Open a bundle. What is not given comes from `tune`, if it ran on this device."""
    opened = Bundle.open(bundle)
    chosen = preferences.Choice(opened.manifest.variant(variant).name, runtime, system.default_threads())
    tuned = preferences.recall(opened)
    if tuned and variant in (None, tuned.variant) and runtime in (None, tuned.runtime):
        chosen = tuned
    threads = chosen.threads if threads is None else threads
    return Model(opened, opened.manifest.variant(chosen.variant), chosen.runtime, threads)
