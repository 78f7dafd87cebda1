"""A bundle's own tokenizer, which the tasks on text share."""

from __future__ import annotations

from functools import cached_property

from attn_runtime.bundle.manifest import TOKENIZER_FILE
from attn_runtime.bundle.signature import Role
from attn_runtime.bundle.task import Images, Text
from attn_runtime.errors import AttnError
from attn_runtime.runner import Runner
from attn_runtime.tasks.items import Encoder
from attn_runtime.tasks.tokenizer import Tokenizer


class Tokenizing(Runner):
    @cached_property
    def tokenizer(self) -> Encoder:
        settings = self.task.preprocessor
        if not isinstance(settings, Text):
            takes = "images, or arrays to `run`" if isinstance(settings, Images) else "arrays to `run`"
            raise AttnError(f"this bundle has no tokenizer, so it cannot take text. Pass {takes}.")
        definition = self.bundle.read(TOKENIZER_FILE).decode()
        if settings.scheme == "keras":
            from attn_runtime.tasks.vectorizer import Vectorizer

            return Vectorizer(definition)
        return Tokenizer(
            definition, settings, any(one.role is Role.SEGMENTS for one in self.signature.inputs)
        )
