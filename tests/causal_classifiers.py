"""Causal models that end in one answer, have strides, or score pairs of positions in their own way."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.causal_models import DEPTH, HEADS, LENGTH, WIDTH, LearnedPositions, Sinusoids, block, ids, sensor


def last_position():
    x = sensor(None)
    y = block(Sinusoids()(layers.Dense(WIDTH)(x)))
    return keras.Model(x, {"label": layers.Dense(5, "softmax")(y[:, -1]), "each": layers.Dense(2)(y)})


def final_states():
    x = sensor()
    each, *last = layers.LSTM(8, return_sequences=True, return_state=True)(layers.Conv1D(8, 3, 2)(x))
    plan = layers.GRU(4, return_sequences=True)(layers.RepeatVector(3)(last[1]))
    return keras.Model(x, [layers.Dense(5)(layers.GRU(16)(each)), plan, each])


def spotter():
    x = sensor(None)
    y = block(layers.Conv1D(WIDTH, 3, 2, "causal", activation="relu")(x))
    pooled = [pool(y) for pool in (layers.GlobalAveragePooling1D(), layers.GlobalMaxPooling1D())]
    return keras.Model(x, layers.Dense(5, "softmax")(layers.Concatenate()(pooled)))


def patches():
    x = sensor()
    y = block(Sinusoids()(layers.Dense(WIDTH)(layers.Reshape((-1, 12))(x))))
    y = block(layers.Conv1D(WIDTH, 2, 2)(y))
    return keras.Model(x, [layers.Dense(3)(y), x[:, -1] + layers.Dense(6)(y[:, -1])])


def two_strides():
    x = sensor(None)
    fine = block(layers.Dense(WIDTH)(x))
    middle = layers.MaxPooling1D(3, 2)(ops.pad(fine, [(0, 0), (2, 0), (0, 0)], constant_values=-1e9))
    coarse = layers.AveragePooling1D(3, 3)(layers.ZeroPadding1D((1, 0))(middle))
    return keras.Model(x, [fine, middle, layers.GRU(8, return_sequences=True)(coarse)])


def spectrogram():
    x = keras.Input((LENGTH, 10, 1), name="x")
    y = layers.Conv2D(8, 3, (2, 1), activation="relu")(layers.ZeroPadding2D(((2, 0), (0, 0)))(x))
    y = layers.BatchNormalization()(layers.DepthwiseConv2D((1, 3), padding="same")(y))
    y += layers.DepthwiseConv2D((2, 1), dilation_rate=(2, 1))(layers.ZeroPadding2D(((2, 0), (0, 0)))(y))
    y = layers.Conv2D(8, 2)(layers.Conv2D(8, 2)(layers.ZeroPadding2D(((2, 0), (0, 0)))(y)))
    return keras.Model(x, layers.Dense(5)(layers.GlobalAveragePooling2D()(layers.MaxPooling2D(2)(y))))


class Frames(layers.Layer):
    def call(self, x):
        return tf.math.log(0.1 + tf.square(tf.signal.frame(x, 6, 2)))


def waveform():
    x = keras.Input((LENGTH,), name="x")
    y = layers.Conv1D(8, 2, 2, groups=2)(Frames()(x))
    return keras.Model(x, layers.Dense(3)(ops.cumsum(y[:, 1:] - y[:, :-1], 1)))


def attention_pooling():
    x = sensor(None)
    y = block(layers.Conv1D(WIDTH, 4)(x))
    weights = layers.Softmax(axis=1)(layers.Dense(1)(y))
    spread = ops.mean(ops.square(y - ops.mean(y, 1, keepdims=True)), 1)
    asked = layers.MultiHeadAttention(HEADS, DEPTH)(y[:, -1:], y)[:, 0]
    return keras.Model(x, layers.Dense(5)(ops.sum(weights * y, 1) + spread + asked))


def padded_text():
    x = ids(None)
    y = block(LearnedPositions(mask_zero=True)(x), merge=layers.Add)
    return keras.Model(x, layers.Dense(5)(layers.GlobalAveragePooling1D()(y)))


def beside_features():
    x, features = sensor(), keras.Input((5,), name="source")
    y = layers.GRU(8)(x, initial_state=layers.Dense(8)(features))
    return keras.Model({"source": features, "x": x}, layers.Dense(5)(layers.Concatenate()([y, features])))


class Bahdanau(layers.Layer):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.score = layers.Dense(8), layers.Dense(8), layers.Dense(1)

    def call(self, x):
        scores = self.score(tf.tanh(self.query(x)[:, :, None] + self.key(x)[:, None]))[..., 0]
        return tf.nn.softmax(scores - 1e9 * np.triu(np.ones(scores.shape[1:], "float32"), 1)) @ x


def additive():
    x = sensor()
    y = block(
        layers.Dense(WIDTH)(x), lambda one: layers.AdditiveAttention()([one, one], use_causal_mask=True)
    )
    return keras.Model(x, block(y, Bahdanau()))


class Shaw(layers.Layer):
    REACH = 4

    def __init__(self, style):
        super().__init__()
        self.style, self.qkv = style, layers.Dense(3 * WIDTH)
        self.keys, self.values = (layers.Embedding(2 * self.REACH + 1, DEPTH) for _ in range(2))

    def build(self, shape):
        self.keys.build(None)

    def call(self, x):
        length = x.shape[1]
        q, k, v = tf.unstack(
            tf.transpose(tf.reshape(self.qkv(x), [-1, length, 3, HEADS, DEPTH]), [2, 0, 3, 1, 4])
        )
        far = np.subtract.outer(*[np.arange(length, dtype="int32")] * 2)
        rows = tf.constant(np.clip(far, -self.REACH, self.REACH) + self.REACH)
        if self.style == "einsum":
            relative = tf.einsum("bhid,ijd->bhij", q, self.keys(rows))
        elif self.style == "by query":  # as the paper's own code has it
            by_query = tf.reshape(tf.transpose(q, [2, 0, 1, 3]), [length, -1, DEPTH])
            relative = tf.matmul(by_query, self.keys(rows), transpose_b=True)
            relative = tf.transpose(tf.reshape(relative, [length, -1, HEADS, length]), [1, 2, 0, 3])
        else:
            each = tf.einsum("bhid,md->bhim", q, self.keys(tf.range(2 * self.REACH + 1)))
            relative = ops.take_along_axis(each, rows[None, None], -1)
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + relative - 1e9 * (far < 0))
        context = weights @ v + tf.einsum("bhij,ijd->bhid", weights, self.values(rows))
        return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, length, WIDTH])


def relative_positions():
    x = sensor()
    y = layers.Dense(WIDTH)(x)
    for style in ("einsum", "by query", "gathered"):
        y += Shaw(style)(layers.LayerNormalization()(y))
    return keras.Model(x, y)


BUILDERS = {
    builder.__name__.replace("_", " "): builder
    for builder in (
        *(last_position, final_states, spotter, patches, two_strides, spectrogram, waveform),
        *(attention_pooling, padded_text, beside_features, additive, relative_positions),
    )
}
