"""A loaded bundle."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property

from attn_runtime.arrays import Array
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import TOKENIZER_FILE
from attn_runtime.bundle.task import Classification, Embedding, Text
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import preferences
from attn_runtime.interpreters.runner import Runner
from attn_runtime.tasks import labels, text
from attn_runtime.tasks.tokenizer import Tokenizer


class Model(Runner):
    """One model file of a bundle, with a method for each task. Any number of threads may call it."""

    def embed(self, texts: Sequence[str], *, truncate: bool = False) -> Array:
        """Embeddings [texts, width]. A text past the longest length is an error unless `truncate`."""
        self.task_of(Embedding)
        return text.run_each(self, self.tokenizer, texts, truncate)

    def classify(self, texts: Sequence[str], *, truncate: bool = False) -> list[tuple[str, float]]:
        """Each text's likeliest label and its score."""
        return labels.best(self.task_of(Classification), text.run_each(self, self.tokenizer, texts, truncate))

    @cached_property
    def tokenizer(self) -> text.Encoder:
        settings = self.task.preprocessor
        if not isinstance(settings, Text):
            raise AttnError("this bundle has no tokenizer, so it cannot take text. Pass arrays to `run`.")
        definition = self.bundle.read(TOKENIZER_FILE).decode()
        if settings.scheme == "keras":
            from attn_runtime.tasks.vectorizer import Vectorizer

            return Vectorizer(definition)
        return Tokenizer(definition, settings.normal_form)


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
