"""Small causal models, written the many ways that people write them."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import attn_export

LENGTH, WIDTH, HEADS, WORDS = 24, 32, 4, 50
DEPTH = WIDTH // HEADS


def sensor(length=LENGTH, name="x"):
    return keras.Input((length, 6), name=name)


def ids(length=LENGTH, name="x"):
    return keras.Input((length,), dtype="int32", name=name)


def block(x, attention=None, merge=lambda: lambda pair: pair[0] + pair[1]):
    normal = layers.LayerNormalization()(x)
    stock = attention is None
    attended = (
        layers.MultiHeadAttention(HEADS, DEPTH)(normal, normal, use_causal_mask=True)
        if stock
        else attention(normal)
    )
    x = merge()([x, attended])
    return merge()([x, layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, "gelu")(layers.LayerNormalization()(x)))])


class LearnedPositions(layers.Layer):
    def __init__(self, mask_zero=False):
        super().__init__()
        self.words = layers.Embedding(WORDS, WIDTH, mask_zero=mask_zero)
        self.places = layers.Embedding(2 * LENGTH, WIDTH)

    def call(self, ids):
        return self.words(ids) + self.places(ops.arange(ops.shape(ids)[1]))

    def compute_mask(self, ids, mask=None):
        return self.words.compute_mask(ids)


class Sinusoids(layers.Layer):
    def call(self, x):
        angles = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None] / 100 ** (np.arange(WIDTH // 2) / 16)
        return x + tf.concat([tf.sin(angles), tf.cos(angles)], -1)


class OwnAttention(layers.Layer):
    def __init__(self, style):
        super().__init__()
        self.style, self.qkv, self.out = style, layers.Dense(3 * WIDTH), layers.Dense(WIDTH)

    def build(self, shape):
        self.bias = self.add_weight((HEADS, LENGTH, LENGTH)) if self.style == "learned bias" else None

    def rotate(self, x):
        angles = np.arange(x.shape[2])[:, None] / 100 ** np.linspace(0, 1, DEPTH // 2)
        cos, sin = np.cos(angles).astype("float32"), np.sin(angles).astype("float32")
        even, odd = x[..., ::2], x[..., 1::2]
        return tf.reshape(tf.stack([even * cos - odd * sin, even * sin + odd * cos], -1), tf.shape(x))

    def call(self, x):
        batch, length = tf.shape(x)[0], x.shape[1]
        q, k, v = tf.unstack(
            tf.transpose(tf.reshape(self.qkv(x), [batch, length, 3, HEADS, DEPTH]), [2, 0, 3, 1, 4])
        )
        keep, far = (
            tf.linalg.band_part(tf.ones((length, length)), -1, 0),
            np.subtract.outer(*[np.arange(length)] * 2),
        )
        slopes = 0.5 ** np.arange(1, HEADS + 1, dtype="float32")[:, None, None]
        if self.style == "rotary":
            scores = tf.matmul(self.rotate(q), self.rotate(k), transpose_b=True)
            weights = tf.nn.softmax(tf.where(keep > 0, scores, -np.inf))
        elif self.style == "merged heads":  # as ports from PyTorch have it
            q, k, v = (tf.reshape(one, [-1, length, DEPTH]) for one in (q, k, v))
            scores = tf.reshape(q @ tf.transpose(k, [0, 2, 1]), [-1, HEADS, length, length])
            scores += (1 - keep) * -1e9 - slopes * far.astype("float32")
            weights = tf.reshape(tf.nn.softmax(scores), [-1, length, length])
        elif self.style == "shared keys":
            scores = tf.einsum("bhtd,bsd->bhts", q, k[:, 0]) + slopes * np.arange(length, dtype="float32")
            powers = tf.exp(
                scores - tf.reduce_max(scores - 1e9 * (1 - keep), -1, keepdims=True) - 1e9 * (1 - keep)
            )
            weights, v = powers / tf.reduce_sum(powers, -1, keepdims=True), v[:, :1]
        else:
            weights = tf.nn.softmax(
                q @ tf.transpose(k, [0, 1, 3, 2]) + self.bias - 1e9 * ((far < 0) | (far > 5))
            )
        context = tf.reshape(weights @ v, [batch, HEADS, length, DEPTH])
        return self.out(tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [batch, length, WIDTH]))


def _own(style):
    x = sensor()
    return keras.Model(x, block(block(layers.Dense(WIDTH)(x), OwnAttention(style)), OwnAttention(style)))


def without_positions():
    x = sensor(None)
    return keras.Model(x, layers.Dense(3)(block(block(layers.Dense(WIDTH)(x)))))


def learned_positions(mask_zero=False):
    x = ids(None)
    return keras.Model(x, layers.Dense(WORDS, "softmax")(block(block(LearnedPositions(mask_zero)(x)))))


def our_layer():
    x = sensor()
    attention = attn_export.SelfAttention(HEADS, WIDTH, causal=True)
    return keras.Model(x, block(Sinusoids()(layers.Dense(WIDTH)(x)), lambda one: attention(one)[0]))


def grouped_queries():
    x = ids()
    attention = layers.GroupQueryAttention(DEPTH, HEADS, 2)
    words = layers.Embedding(WORDS, WIDTH, mask_zero=True)(x)
    return keras.Model(
        x, layers.RMSNormalization()(block(words, lambda one: attention(one, one, use_causal_mask=True)))
    )


def convolutions():
    x = sensor()
    y = layers.BatchNormalization()(layers.Conv1D(WIDTH, 3, padding="causal", activation="relu")(x))
    y += layers.Conv1D(WIDTH, 3, padding="causal", dilation_rate=4)(y)
    y += layers.DepthwiseConv1D(4)(layers.ZeroPadding1D((3, 0))(y))
    y += layers.SeparableConv1D(WIDTH, 2, dilation_rate=2)(layers.ZeroPadding1D((2, 0))(y))
    y += layers.Conv1D(WIDTH, 2, padding="causal", groups=4)(y)
    return keras.Model(x, layers.TimeDistributed(layers.Dense(3))(block(y)))


def recurrent():
    x = sensor()
    y = layers.GRU(WIDTH, return_sequences=True)(layers.LSTM(WIDTH, return_sequences=True)(x))
    y = layers.LSTM(4, return_sequences=True)(layers.SimpleRNN(8, return_sequences=True)(block(y)))
    return keras.Model(x, [y, ops.cumsum(y, axis=1)])


class LinearAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.qkv = layers.Dense(3 * WIDTH)

    def call(self, x):
        q, k, v = tf.split(self.qkv(x), 3, -1)
        q, k = tf.nn.elu(q) + 1, tf.nn.elu(k) + 1
        sums = tf.cumsum(k[..., :, None] * v[..., None, :], 1)
        return tf.einsum("btd,btde->bte", q, sums) / tf.reduce_sum(q * tf.cumsum(k, 1), -1, keepdims=True)


def linear_attention():
    x = sensor(None)
    return keras.Model(x, block(layers.Conv1D(WIDTH, 2, padding="causal")(x), LinearAttention()))


def frames():
    x = keras.Input((LENGTH, 6, 5, 2), name="x")
    y = layers.ConvLSTM2D(4, 3, padding="same", return_sequences=True)(x)
    y = layers.ConvLSTM2D(3, 2, strides=2, return_sequences=True, return_state=True)(y)[0]
    y = layers.ConvLSTM1D(3, 2, return_sequences=True)(layers.Reshape((LENGTH, 6, 3))(y))
    return keras.Model(x, y)


def every_kind_of_state():
    """One attention layer comes last, so with a window it sees the last N of what the others make."""
    x = sensor(None)
    y = layers.GRU(WIDTH, return_sequences=True, name="below")(layers.Conv1D(8, 3, padding="causal")(x))
    return keras.Model(x, layers.MultiHeadAttention(HEADS, DEPTH, name="top")(y, y, use_causal_mask=True))


class Shifted(layers.Layer):
    def call(self, x):
        earlier = tf.concat([tf.zeros_like(x[:, :2]), x[:, :-2]], 1)
        return tf.linalg.band_part(tf.matmul(x, earlier, transpose_b=True), 6, 0) @ x / WIDTH


def shifts():
    x = sensor()
    return keras.Model(x, block(layers.Dense(WIDTH)(x), Shifted()))


def translator():
    source, target = ids(10, "source"), ids(name="target")
    memory = LearnedPositions()(source)
    memory += layers.MultiHeadAttention(HEADS, DEPTH)(memory, memory)
    summary = layers.GlobalAveragePooling1D()(memory)
    y = layers.GRU(WIDTH, return_sequences=True)(LearnedPositions()(target), initial_state=summary)
    y = block(y + layers.RepeatVector(LENGTH)(summary))
    y += layers.MultiHeadAttention(HEADS, DEPTH)(y, memory)
    return keras.Model({"source": source, "target": target}, layers.Dense(WORDS)(y))


def _keras_hub(family):
    import keras_hub

    sizes = {"vocabulary_size": WORDS, "num_layers": 2, "hidden_dim": WIDTH, "intermediate_dim": 2 * WIDTH}
    heads = {"num_query_heads": HEADS, "num_key_value_heads": 2}
    if family == "GPT2":
        return keras_hub.models.GPT2Backbone(**sizes, num_heads=HEADS, max_sequence_length=LENGTH)
    return getattr(keras_hub.models, f"{family}Backbone")(
        **sizes, **heads, **({"head_dim": DEPTH} if family == "Gemma" else {})
    )


BUILDERS = {
    "without positions": without_positions,
    "learned positions": learned_positions,
    "padding id": lambda: learned_positions(mask_zero=True),
    "our layer": our_layer,
    "grouped queries": grouped_queries,
    "convolutions": convolutions,
    "recurrent": recurrent,
    "linear attention": linear_attention,
    "frames": frames,
    "every kind of state": every_kind_of_state,
    "shifts": shifts,
    "translator": translator,
    **{
        style: lambda style=style: _own(style)
        for style in ("rotary", "merged heads", "shared keys", "learned bias")
    },
    **{family: lambda family=family: _keras_hub(family) for family in ("GPT2", "Llama", "Gemma")},
}


def build(name, builders=BUILDERS):
    """With weights large enough that every part shows in the output."""
    keras.utils.set_random_seed(0)
    model, random = builders[name](), np.random.default_rng(0)
    for weight in model.trainable_weights:
        is_table = "embeddings" in weight.path
        weight.assign(weight + random.normal(0, 0.5 if is_table else 0.08, weight.shape))
    return model
