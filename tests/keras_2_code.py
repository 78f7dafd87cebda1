"""Classes as they were written for Keras 2."""

import tensorflow as tf
import tf_keras as keras
from tf_keras.layers import Add, Dense, Dropout, Layer, LayerNormalization, MultiHeadAttention


class Encoder(Layer):
    """`training` has no default, and it and the mask are passed by position."""

    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.attention = MultiHeadAttention(2, width // 2, dropout=0.1)
        self.feed_forward = keras.Sequential([Dense(2 * width, "relu"), Dense(width)])
        self.first, self.second = LayerNormalization(), LayerNormalization()
        self.dropout, self.add = Dropout(0.1), Add()
        self.supports_masking = True

    def call(self, x, training, mask=None):
        attended = self.attention(x, x, x, None if mask is None else tf.cast(mask[:, None], tf.int32))
        x = self.first(self.add([x, self.dropout(attended, training)]))
        return self.second(x + self.feed_forward(x))


class Bounded(Layer):
    """The function has another slope in Keras 3."""

    def call(self, x):
        return keras.activations.hard_sigmoid(x)


class Scaled(Layer):
    """It hands on a mask only in Keras 3."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = keras.__version__.startswith("3")

    def call(self, x):
        return 2 * x
