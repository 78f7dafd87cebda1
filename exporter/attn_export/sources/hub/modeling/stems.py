"""What precedes an encoder's first block: the embedding of tokens, image patches or a spectrogram."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.architecture import AudioEmbeddings, Encoder, PatchEmbeddings, TokenEmbeddings
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.modeling.layers import dense, filled, norm
from attn_export.sources.hub.settings.sentence import pooling_of
from attn_export.sources.hub.settings.tokenizer import gives_segments
from attn_runtime.bundle.signature import BATCH, SEQ, Role, TensorSpec
from attn_runtime.bundle.task import Audio, Preprocessor

MASK = "attention_mask"


@dataclass(frozen=True)
class Stem:
    inputs: tuple[TensorSpec, ...]
    layers: list[Any]
    run: Callable[[Tensors], Tensor]
    tokens: int  # how many it makes; for text, the most
    preprocessor: Preprocessor = field(default_factory=Preprocessor)


def stem_for(checkpoint: Checkpoint, encoder: Encoder) -> Stem:
    part = encoder.embeddings
    if isinstance(part, TokenEmbeddings):
        return _text(checkpoint, part, encoder.width)
    if isinstance(part, PatchEmbeddings):
        return _image(checkpoint, part, encoder.width)
    return _audio(checkpoint, part, encoder.width)


def _text(checkpoint: Checkpoint, part: TokenEmbeddings, width: int) -> Stem:
    tensors = checkpoint.tensors
    table = tensors.get(part.words, None, width)
    words = filled(
        keras.layers.Embedding(*table.shape, embeddings_initializer="zeros", name="words"), (None,), table
    )
    normalize = norm(tensors, part.norm, "embedding_norm", width)
    inputs: tuple[TensorSpec, ...] = (
        TensorSpec("input_ids", "int32", (BATCH, SEQ), len(table), role=Role.TOKENS),
        TensorSpec(MASK, "int32", (BATCH, SEQ), 2, 1, Role.MASK),
    )
    if isinstance(part.positions, int):
        return Stem(
            inputs, [words, normalize], lambda given: normalize(words(given["input_ids"])), part.positions
        )

    positions = tensors.get(part.positions, None, width)[part.padding_id :]
    reserved = 0 if part.padding_id is None else 1
    segments = np.zeros((1, width), np.float32)
    if part.segments and part.segments in tensors:
        segments = tensors.get(part.segments, None, width)
    if len(segments) > 1 and gives_segments(checkpoint) and not pooling_of(checkpoint):  # which sees no pairs
        inputs += (TensorSpec("token_type_ids", "int32", (BATCH, SEQ), len(segments), 0, Role.SEGMENTS),)

    def placed(ids: Tensor) -> Tensor:
        if ids.shape[1] is None:
            whole = tf.constant(positions + segments[0])
            return whole if reserved else whole[: tf.shape(ids)[1]]
        return positions[: ids.shape[1] + reserved] + segments[0]

    def run(given: Tensors) -> Tensor:
        added = placed(given["input_ids"])
        if reserved:  # a text may spell the padding token, so the mask alone does not tell
            is_word = tf.cast(tf.not_equal(given["input_ids"], part.padding_id), tf.float32)
            real = tf.cast(given[MASK], tf.float32) * is_word
            added = tf.gather(added, tf.cast(tf.cumsum(real, 1) * real, tf.int32))
        x = words(given["input_ids"]) + added
        if "token_type_ids" in given:
            x += tf.gather(segments - segments[0], given["token_type_ids"])
        return normalize(x)

    return Stem(inputs, [words, normalize], run, len(positions) - reserved)


def _image(checkpoint: Checkpoint, part: PatchEmbeddings, width: int) -> Stem:
    tensors, (high, wide), (rows, columns) = checkpoint.tensors, part.patch, part.grid
    channels, tokens = checkpoint.config.get("num_channels", 3), rows * columns + 1
    kernel = tensors.get(f"{part.projection}.weight", width, channels, high, wide)
    # Patches do not overlap, so the convolution is a Dense layer and gets the same recipe.
    project = dense(
        Linear.of(kernel.reshape(width, -1).T, tensors.get(f"{part.projection}.bias", width)), "patches"
    )
    stored = tensors.get(part.positions, 1, None if part.resize else tokens, width)[0]
    added = np.array(part.resize(stored) if part.resize else stored)
    added[0] += tensors.get(part.class_token, 1, 1, width)[0, 0]

    def run(given: Tensors) -> Tensor:
        x = given["pixel_values"]
        if part.size != (rows * high, columns * wide):
            x = x[:, :, : rows * high, : columns * wide]
        x = tf.reshape(x, [-1, channels, rows, high, columns * wide])
        x = tf.reshape(tf.transpose(x, [0, 2, 1, 3, 4]), [-1, channels * high, columns, wide])
        patches = tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, rows * columns, channels * high * wide])
        return tf.pad(project(patches), [(0, 0), (1, 0), (0, 0)]) + added

    spec = TensorSpec("pixel_values", "float32", (BATCH, channels, *part.size), role=Role.PIXELS)
    stated = {"input": f"images as float32 {spec.shape_text()}, prepared as these fields say"}
    return Stem((spec,), [project], run, tokens, replace(part.images, stated=stated | part.images.stated))


def _audio(checkpoint: Checkpoint, part: AudioEmbeddings, width: int) -> Stem:
    tensors, frames = checkpoint.tensors, 2 * part.tokens

    def convolution(prefix: str, name: str, channels: int) -> Any:
        """As a Dense layer over `windows`, so that it computes in int8 too."""
        kernel = tensors.get(f"{prefix}.weight", width, channels, 3).transpose(2, 1, 0)
        return dense(Linear.of(kernel, tensors.get(f"{prefix}.bias", width), input_axes=2), name, "gelu")

    def windows(x: Tensor, stride: int) -> Tensor:
        padded = tf.pad(x, [(0, 0), (1, 1), (0, 0)])
        return tf.concat([padded[:, tap : tap + x.shape[1] : stride] for tap in range(3)], -1)

    first, second = map(convolution, part.convolutions, ("conv1", "conv2"), (part.bins, width), strict=True)
    positions = tensors.get(part.positions, part.tokens, width)

    def run(given: Tensors) -> Tensor:
        x = tf.transpose(given["input_features"], [0, 2, 1])
        return second(windows(first(windows(x, 1)), 2)) + positions

    stated = checkpoint.settings("processor_config.json").get("feature_extractor")
    stated = stated or checkpoint.settings("preprocessor_config.json")
    steps: dict[str, Any] = {
        "input": f"Whisper's log-mel spectrogram of mono audio, float32 [batch, {part.bins}, {frames}]"
    }
    # Numbers only: a string may be a path of the computer that saved the checkpoint.
    steps |= {key: value for key, value in stated.items() if isinstance(value, int | float)}
    spec = TensorSpec("input_features", "float32", (BATCH, part.bins, frames), role=Role.SPECTROGRAM)
    return Stem((spec,), [first, second], run, part.tokens, Audio(steps))
