"""A loaded bundle."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.generation import Generation
from attn_runtime.bundle.task import Answering, Classification, Embedding, Images, Preprocessor, Text
from attn_runtime.bundle.transcription import Transcription
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import preferences
from attn_runtime.tasks import images, labels, raw
from attn_runtime.tasks.generation.generator import Generating
from attn_runtime.tasks.items import (
    IMAGES_AT_ONCE,
    Progress,
    listed,
    table_of,
    token_limit,
    unit_rows,
)
from attn_runtime.tasks.spans import answers, chunks, entities
from attn_runtime.tasks.spans.answers import Answer
from attn_runtime.tasks.spans.chunks import Chunk
from attn_runtime.tasks.spans.entities import Entity
from attn_runtime.tasks.spans.windows import Document
from attn_runtime.tasks.speech.transcriber import Transcribing
from attn_runtime.tasks.tokenizer import Tokenizer, require_text


class Model(Generating, Transcribing):
    """One model file of a bundle, with a method for each task. Any number of threads may call it.

    A text past the longest length is an error unless `truncate`. `progress` is told of each few inputs done.
    """

    def _finished(self, given: Any) -> Any:
        return raw.finished(self.signature, self.task.preprocessor, given)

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
        return unit_rows(rows) if normalize else rows

    def embed_chunks(
        self,
        text: str,
        *,
        tokens: int | None = None,
        overlap: int | None = None,
        prefix: str = "",
        normalize: bool = False,
        progress: Progress = None,
    ) -> list[Chunk]:
        """Cut a text of any length into overlapping chunks, and embed each with `prefix` before it."""
        self._require("embed_chunks")
        tokenizer = self._locating_tokenizer()
        document = Document.of(tokenizer, text, "the text")
        return chunks.embed(
            self,
            tokenizer,
            document,
            tokens=tokens,
            overlap=overlap,
            prefix=prefix,
            normalize=normalize,
            progress=progress,
        )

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
        pairs = [(query, text) for text in listed(texts, "strings")]
        scores = self._table(pairs, truncate, progress)[:, 0].tolist()
        return sorted(enumerate(scores), key=lambda item: -item[1])

    def entities(self, text: str, *, progress: Progress = None) -> list[Entity]:
        """The named entities in a text of any length, in order."""
        self._require("entities")
        tokenizer = self._locating_tokenizer()
        document = Document.of(tokenizer, text, "the text")
        return entities.find(self, tokenizer, self.task_of(Classification), document, progress)

    def answer(self, question: str, context: str, *, progress: Progress = None) -> Answer:
        """The span of a context of any length that best answers the question."""
        self._require("answer")
        tokenizer = self._locating_tokenizer()
        return answers.find(
            self, tokenizer, question, Document.of(tokenizer, context, "the context"), progress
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

    def _locating_tokenizer(self) -> Tokenizer:
        if not isinstance(self.tokenizer, Tokenizer):
            raise AttnError(
                "this bundle's TextVectorization cannot say where its tokens are in a text. "
                "Use `tokenizer.encode` and `run`."
            )
        return self.tokenizer

    def _require(self, method: str) -> None:
        if method not in self.methods:
            others = "".join(f"`{name}`, or " for name in self.methods)
            raise AttnError(
                f"`{method}` does not suit this bundle, whose task is {self.task.kind}. "
                f"Use {others}`run` for raw outputs."
            )

    def _table(self, given: Iterable[Any], truncate: bool, progress: Progress) -> Array:
        settings, spec = self.task.preprocessor, self.signature.inputs[0]
        if type(settings) is Preprocessor:  # it takes only arrays
            return self.run(given)[str(self.task.output)]
        if isinstance(settings, Images):
            if isinstance(given, np.ndarray) and given.ndim < 4 and (given.ndim < 3 or given.shape[2] <= 4):
                raise AttnError(
                    f"got one picture {list(given.shape)}; expected a list of them. Write [item]."
                )
            numbered = enumerate(listed(given, "images"), 1)
            pixels = ({spec.name: images.prepare(settings, spec, one, f"image {at}")} for at, one in numbered)
            return table_of(self, pixels, progress, IMAGES_AT_ONCE)
        tokenizer, limit = self.tokenizer, token_limit(self.signature)
        numbered = enumerate(listed(given, "strings"), 1)
        tokens = (tokenizer.encode(one, limit, truncate, label=f"text {at}") for at, one in numbered)
        return table_of(self, tokens, progress)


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
