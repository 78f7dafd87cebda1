"""Keras models of the kinds that users bring, briefly trained on made-up tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from attn_runtime.arrays import Array
from benchmarks.corpus import photographs, sentences

CLASSES, VOCABULARY, TOKENS = 6, 2000, 64
Task = Callable[[int, int], tuple[Array, Array]]  # (count, seed) -> inputs and labels


def signals(count: int, seed: int) -> tuple[Array, Array]:
    """Nine noisy channels, 96 steps long; the label is their frequency."""
    random = np.random.default_rng(seed)
    labels, phases = random.integers(CLASSES, size=count), random.uniform(0, 7, (count, 1, 9))
    waves = np.sin(np.arange(96)[:, None] * (labels[:, None, None] + 1) * 0.15 + phases)
    return (waves * np.linspace(0.5, 2, 9) + random.normal(0, 0.5, waves.shape)).astype(np.float32), labels


def pictures(count: int, seed: int) -> tuple[Array, Array]:
    """Patches of photographs, 64 pixels a side; the label is how the colours were swapped."""
    random, photos = np.random.default_rng(seed), photographs(8, held_out=seed > 1).transpose(0, 2, 3, 1)
    labels, orders = (
        random.integers(CLASSES, size=count),
        ([0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]),
    )
    corners = random.integers(160, size=(count, 2))
    patches = [
        photos[n % 8, y : y + 64, x : x + 64][..., orders[labels[n]]] for n, (y, x) in enumerate(corners)
    ]
    return np.array(patches), labels


def words(count: int, seed: int) -> tuple[Array, Array]:
    """Running prose as word ids; the label at each position is the next word."""
    text = " ".join(sentences()).lower().split()
    _, ids, counts = np.unique(text, return_inverse=True, return_counts=True)
    ids = np.minimum(np.argsort(np.argsort(-counts, kind="stable"))[ids], VOCABULARY - 1).astype(np.int32)
    half = len(ids) // 2 - TOKENS
    starts = np.random.default_rng(seed).integers(half, size=count) + half * (seed > 1)
    windows = ids[starts[:, None] + np.arange(TOKENS + 1)]
    return windows[:, :-1], windows[:, 1:]


def topics(count: int, seed: int) -> tuple[Array, Array]:
    ids = words(count, seed)[0]
    return ids, (ids < 8).sum(1) % CLASSES


def _block(x: Any, attend: Callable[[Any], Any], feed: Callable[[int], Any] = layers.Dense) -> Any:
    x = x + attend(layers.LayerNormalization()(x))
    wide = layers.Activation("relu")(feed(4 * x.shape[-1])(layers.LayerNormalization()(x)))
    return x + feed(x.shape[-1])(wide)


def _stock(x: Any) -> Any:
    return layers.MultiHeadAttention(4, x.shape[-1] // 4)(x, x)


def _classes(x: Any) -> Any:
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))


class Positions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, x: Any) -> Any:
        return x + self.table


class CausalAttention(layers.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = layers.Dense(3 * width), layers.Dense(width)

    def call(self, x: Any) -> Any:
        length, width = x.shape[1:]
        query, key, value = (
            ops.transpose(ops.reshape(part, (-1, length, 4, width // 4)), (0, 2, 1, 3))
            for part in ops.split(self.qkv(x), 3, -1)
        )
        scores = ops.matmul(query, ops.swapaxes(key, 2, 3)) / (width // 4) ** 0.5
        weights = ops.softmax(scores + np.triu(np.full((length, length), -1e9, np.float32), 1))
        return self.out(ops.reshape(ops.swapaxes(ops.matmul(weights, value), 1, 2), (-1, length, width)))


def sensor_transformer(x: Any) -> Any:
    x = layers.Conv1D(96, 5, padding="same")(x)
    for size in (1, 3):
        x = _block(x, _stock, lambda width: layers.Conv1D(width, size, padding="same"))  # noqa: B023
    return _classes(x)


def mobile_vit(x: Any) -> Any:
    x = layers.Conv2D(32, 3, 2, "same", activation="swish")(x)
    x = layers.DepthwiseConv2D(3, 2, "same", activation="swish")(layers.Conv2D(96, 1, activation="swish")(x))
    x = layers.Conv2D(64, 3, padding="same", activation="swish")(
        layers.BatchNormalization()(layers.Conv2D(64, 1)(x))
    )
    tokens = _block(
        layers.Reshape((4, 64, 96))(layers.Conv2D(96, 1)(x)),
        lambda h: layers.MultiHeadAttention(2, 48, attention_axes=2)(h, h),
    )
    fused = layers.Concatenate()([x, layers.Conv2D(64, 1)(layers.Reshape((16, 16, 96))(tokens))])
    return _classes(
        layers.Reshape((256, 64))(layers.Conv2D(64, 3, padding="same", activation="swish")(fused))
    )


def small_vit(x: Any) -> Any:
    x = Positions()(layers.Reshape((64, 128))(layers.Conv2D(128, 8, 8)(x)))
    return _classes(layers.LayerNormalization()(_block(_block(_block(x, _stock), _stock), _stock)))


def bilstm(ids: Any) -> Any:
    x = layers.Bidirectional(layers.LSTM(96, return_sequences=True))(layers.Embedding(VOCABULARY, 96)(ids))
    return _classes(x + _stock(x))


def gru(x: Any) -> Any:
    x = layers.GRU(128, return_sequences=True)(x)
    return _classes(x + _stock(x))


def mini_gpt(ids: Any) -> Any:
    x = Positions()(layers.Embedding(VOCABULARY, 128)(ids))
    x = _block(_block(x, CausalAttention(128)), CausalAttention(128))
    return layers.Dense(VOCABULARY)(layers.LayerNormalization()(x))


def grouped_query(x: Any) -> Any:
    x = Positions()(layers.Dense(128)(x))
    for _ in range(2):
        x = _block(x, lambda h: layers.GroupQueryAttention(16, 8, 2)(h, h))
    return _classes(x)


def _language_model(name: str, **sizes: int) -> Callable[[Any], Any]:
    def body(ids: Any) -> Any:
        import keras_hub

        backbone = getattr(keras_hub.models, name)(
            VOCABULARY, num_layers=2, hidden_dim=128, intermediate_dim=512, **sizes
        )
        hidden = backbone({"token_ids": ids, "padding_mask": ops.cast(ops.greater_equal(ids, 0), "int32")})
        return backbone.token_embedding(hidden, reverse=True)

    return body


@dataclass(frozen=True)
class Recipe:
    body: Callable[[Any], Any]
    task: Task

    def trained(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        x, labels = self.task(640, 0)
        given = keras.Input(x.shape[1:], dtype=x.dtype.name, name="x")
        model = keras.Model(given, layers.Identity(name="y")(self.body(given)))
        model.compile(
            keras.optimizers.Adam(2e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        model.fit(x, labels, batch_size=16, verbose=0)
        return model


MODELS = {
    "sensor transformer": Recipe(sensor_transformer, signals),
    "MobileViT-like": Recipe(mobile_vit, pictures),
    "small ViT": Recipe(small_vit, pictures),
    "BiLSTM with attention": Recipe(bilstm, topics),
    "GRU with attention": Recipe(gru, signals),
    "mini-GPT": Recipe(mini_gpt, words),
    "grouped-query": Recipe(grouped_query, signals),
    "GPT-2-like": Recipe(_language_model("GPT2Backbone", num_heads=4, max_sequence_length=TOKENS), words),
    "Gemma-like": Recipe(
        _language_model("GemmaBackbone", num_query_heads=4, num_key_value_heads=1, head_dim=32), words
    ),
}
