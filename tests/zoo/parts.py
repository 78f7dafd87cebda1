"""What the zoo's models share, and how an export of one is judged."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


@dataclass
class Entry:
    model: keras.Model
    draw: Callable  # (random generator, rows) -> inputs as `predict` takes them, or a list of texts
    options: dict = field(default_factory=dict)
    judge: keras.Model | None = None  # for mixed precision: the same weights in float32

    def samples(self, rows, seed):
        return self.draw(np.random.default_rng(seed), rows)

    def predict(self, x):
        given = tf.constant(x) if isinstance(x, list) else x
        return keras.tree.flatten((self.judge or self.model).predict(given, verbose=0))


def noise(*shape, mean=0, spread=1):
    return lambda random, rows: (mean + spread * random.normal(size=(rows, *shape))).astype("float32")


def pixels(*shape):
    return lambda random, rows: random.integers(0, 256, (rows, *shape)).astype("float32")


def tokens(length, vocabulary=200):
    """Ids, then zeros."""

    def draw(random, rows):
        is_real = np.arange(length) < random.integers(length // 2, length + 1, (rows, 1))
        return (random.integers(1, vocabulary, (rows, length)) * is_real).astype("int32")

    return draw


def named(**draws):
    return lambda random, rows: {name: draw(random, rows) for name, draw in draws.items()}


@contextmanager
def global_policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def encoder(x, heads=4, **call):
    width = x.shape[-1]
    normed = layers.LayerNormalization(epsilon=1e-6)(x)
    x = x + layers.MultiHeadAttention(heads, width // heads, dropout=0.1)(normed, normed, **call)
    hidden = layers.Dense(2 * width, "gelu")(layers.LayerNormalization(epsilon=1e-6)(x))
    return layers.Add()([x, layers.Dense(width)(layers.Dropout(0.1)(hidden))])


def head(x, classes=5):
    return layers.Dense(classes, "softmax")(layers.GlobalAveragePooling1D()(x))


class ClassToken(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight((1, 1, shape[-1]), "random_normal")
        self.table = self.add_weight((1, shape[1] + 1, shape[-1]), "random_normal")

    def call(self, x):
        return tf.concat([tf.tile(self.token, [tf.shape(x)[0], 1, 1]), x], 1) + self.table


class PositionalEmbedding(layers.Layer):
    def __init__(self, length, vocabulary=200, width=64, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.positions = (layers.Embedding(n, width, "normal") for n in (vocabulary, length))

    def call(self, ids):
        return self.tokens(ids) + self.positions(ops.arange(0, ops.shape(ids)[-1], 1))

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


def outputs_of(deployed, x):
    """A loaded bundle's answers, in the order of `predict`'s."""
    if not isinstance(x, list):
        return list(deployed.run(x).values())
    limit = deployed.signature.lengths[-1]
    rows = [deployed.run(deployed.tokenizer.encode(one, limit, False)) for one in x]
    return [np.concatenate([row[name] for row in rows]) for name in rows[0]]


def worst_sample(expected, actual):
    """In dB, against the sample's own level or, where that is lower, the typical sample's.

    Integers count 100 dB if nine in ten agree.
    """
    worst = []
    for wanted, got in zip(expected, actual, strict=True):
        assert wanted.shape == got.shape
        if wanted.dtype.kind in "iub":
            worst.append(100 * (np.mean(wanted == got) >= 0.9))
            continue
        signal, error = (
            np.square(one.reshape(len(one), -1), dtype=float).sum(1) for one in (wanted, got - wanted)
        )
        worst.append(np.min(10 * np.log10(np.maximum(signal, np.median(signal)) / (error + 1e-30))))
    return float(np.min(worst))
