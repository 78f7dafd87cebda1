"""An original that transcribes speech."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attn_export.model.original import Original
from attn_runtime.arrays import Array
from attn_runtime.bundle.transcription import Transcription
from attn_runtime.tasks.speech.decoding import Decoder, decode
from attn_runtime.tasks.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Recogniser(Original):
    task: Transcription
    listen: Callable[[Array], Decoder]  # encodes features, and gives the float decoder that reads them

    def own_tokens(self, features: Array) -> Array:
        """[1, bins, frames] -> [1, tokens]: what the decoder is fed while it transcribes them."""
        task = self.task
        decoded = decode(self.listen(features), task, task.language, task.translates, task.timestamps)
        return np.array([decoded.prompt + decoded.tokens], np.int32)

    @cached_property
    def vocabulary(self) -> Tokenizer:
        return Tokenizer(str(self.tokenizer))
