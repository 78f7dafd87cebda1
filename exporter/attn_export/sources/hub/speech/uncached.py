"""The float model, as a stream that the runtime's decoding can drive. Calibration gets its tokens so."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from attn_export.model.attention import Projected
from attn_export.model.original import Tensor
from attn_export.sources.hub.modeling.decoder import DecoderModel
from attn_runtime.arrays import Array, Arrays
from attn_runtime.tasks.speech.decoding import TOKENS

# Each step runs all tokens again, so a transcript is cut short. They are padded, so that few graphs serve.
MAX_TOKENS, PADDING = 96, 32


class Uncached:
    def __init__(self, encode: Callable[[Tensor], Tensor], decoder: DecoderModel, context: int) -> None:
        def start(features: Tensor) -> list[Projected]:
            encoded = encode(features)
            return [block.cross_attention.project(encoded) for block in decoder.blocks]

        def step(ids: Tensor, last: Tensor, sources: list[Projected]) -> Tensor:
            return decoder.logits(tf.gather(decoder.hidden(ids, sources), last[None], axis=1))

        self.limit = min(context, MAX_TOKENS)
        self._start = tf.function(start, autograph=False)
        self._step = tf.function(step, autograph=False)
        self._sources: list[Projected] = []
        self._ids: list[int] = []

    def listen(self, features: Array) -> Uncached:
        """Start again, on another window."""
        self._sources = self._start(tf.constant(features))
        self.reset()
        return self

    def reset(self) -> None:
        self._ids = []

    def advance(self, given: Arrays) -> Arrays:
        self._ids += given[TOKENS][0].tolist()
        padded = np.pad(self._ids, (0, -len(self._ids) % PADDING))[None, : self.limit]
        logits = self._step(tf.constant(padded, tf.int32), tf.constant(len(self._ids) - 1), self._sources)
        return {"logits": np.array(logits)}
