"""Layers and models as users write them: no get_config, no registration."""

import keras
import tensorflow as tf
from keras import layers


class SelfAttention(layers.Layer):
    def __init__(self, num_heads, d_model):
        super().__init__()
        self.num_heads, self.d_model, self.depth = num_heads, d_model, d_model // num_heads
        self.wq, self.wk, self.wv, self.dense = (
            layers.Dense(d_model, bias_initializer="normal") for _ in range(4)
        )

    def split(self, x):
        return tf.transpose(tf.reshape(x, (tf.shape(x)[0], -1, self.num_heads, self.depth)), [0, 2, 1, 3])

    def scores(self, query, key):
        return tf.matmul(query, key, transpose_b=True) / self.depth**0.5

    def call(self, x):
        weights = tf.nn.softmax(self.scores(self.split(self.wq(x)), self.split(self.wk(x))))
        context = tf.transpose(tf.matmul(weights, self.split(self.wv(x))), [0, 2, 1, 3])
        return self.dense(tf.reshape(context, (tf.shape(x)[0], -1, self.d_model))), weights


class OtherScale(SelfAttention):
    def scores(self, query, key):
        return tf.matmul(query, key, transpose_b=True) / self.d_model**0.5


class Rotary(SelfAttention):
    def scores(self, query, key):
        angles = tf.cast(tf.range(tf.shape(query)[2]), tf.float32)[:, None] * 0.01

        def turn(x):
            first, second = tf.split(x, 2, -1)
            return x * tf.cos(angles) + tf.concat([-second, first], -1) * tf.sin(angles)

        return super().scores(turn(query), turn(key))


class TransformerBlock(layers.Layer):
    def __init__(self, width=64):
        super().__init__()
        self.att = layers.MultiHeadAttention(4, 24, dropout=0.1)
        self.ffn = keras.Sequential([layers.Dense(2 * width, "gelu"), layers.Dense(width)])
        self.norm1, self.norm2 = layers.LayerNormalization(), layers.LayerNormalization()
        self.dropout = layers.Dropout(0.1)

    def call(self, inputs, training=False):
        x = self.norm1(inputs + self.dropout(self.att(inputs, inputs), training=training))
        return self.norm2(x + self.ffn(x))


class TokenAndPosition(layers.Layer):
    def __init__(self, length, vocabulary, width):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(vocabulary, width), layers.Embedding(length, width)

    def call(self, ids):
        return self.tokens(ids) + self.positions(keras.ops.arange(keras.ops.shape(ids)[-1]))


def tutorial_classifier():
    ids = keras.Input((12,), name="ids")
    x = TransformerBlock()(TokenAndPosition(12, 200, 64)(ids))
    return keras.Model(ids, layers.Dense(3, "softmax", name="topic")(layers.GlobalAveragePooling1D()(x)))


def masked_classifier():
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(200, 64, "normal", mask_zero=True)(ids)
    normed = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(4, 16)(normed, normed)])
    x = layers.Dense(128, "gelu")(x)
    return keras.Model(ids, layers.Dense(3, name="scores")(layers.GlobalAveragePooling1D()(x)))


def image_model():
    image = keras.Input((12, 12, 16), name="image")
    x = layers.Conv2D(64, 3, strides=2, padding="same", activation="relu")(image)
    x = layers.Conv1D(64, 3, dilation_rate=2)(layers.Reshape((36, 64))(layers.BatchNormalization()(x)))
    x = layers.EinsumDense("abc,cde->abde", (None, 4, 32), bias_axes="e")(
        layers.MultiHeadAttention(2, 32)(x, x)
    )
    return keras.Model(image, layers.EinsumDense("abcd,cde->abe", (None, 64), name="features")(x))


def wrapped(layer, shape=(10, 64)):
    x = keras.Input(shape)
    return keras.Model(x, layer(x))
