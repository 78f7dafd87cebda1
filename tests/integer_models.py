"""Small models that together use everything an integer-only file can hold. Each returns its data too."""

import keras
import numpy as np
from keras import layers, ops

from attn_export import SelfAttention
from tests.reference import normal


class Weight(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight((1, 1, shape[-1]), keras.initializers.RandomNormal(0, 0.05))
        self.positions = self.add_weight((shape[1] + 1, shape[2]), keras.initializers.RandomNormal(0, 0.05))

    def call(self, x):
        token = ops.broadcast_to(self.token, (ops.shape(x)[0], 1, x.shape[2]))
        return ops.concatenate([token, x], 1) + self.positions


class OwnAttention(layers.Layer):
    def build(self, shape):
        self.qkv = layers.Dense(3 * shape[-1])
        self.qkv.build(shape)

    def call(self, x):
        length, width = x.shape[1:]
        query, key, value = (
            ops.transpose(ops.reshape(part, (-1, length, 2, width // 2)), (0, 2, 1, 3))
            for part in ops.split(self.qkv(x), 3, -1)
        )
        scores = ops.matmul(query, ops.swapaxes(key, 2, 3)) / (width // 2) ** 0.5
        weights = ops.softmax(ops.where(np.tri(length, dtype=bool), scores, -1e9))
        return ops.reshape(ops.swapaxes(ops.matmul(weights, value), 1, 2), (-1, length, width))


def block(x, activation="gelu", norm=layers.LayerNormalization, is_pre_norm=True, **call):
    width = x.shape[-1]
    for step in (
        lambda h: layers.MultiHeadAttention(2, width // 2)(h, h, **call),
        lambda h: layers.Dense(width)(layers.Dense(2 * width, activation)(h)),
    ):
        x = layers.Add()([x, step(norm()(x))]) if is_pre_norm else norm()(layers.Add()([x, step(x)]))
    return x


def built(x, body):
    """With gains, shifts and biases that are not 1 and 0, so that folding them can go wrong."""
    given = keras.Input(x.shape[1:], dtype=x.dtype.name, name="x")
    model, random = keras.Model(given, layers.Identity(name="y")(body(given))), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("gamma", "beta", "bias", "scale", "alpha", "moving_mean"):
            weight.assign(weight + random.uniform(-0.3, 0.3, weight.shape).astype(np.float32))
    return model, x


def normalised(given, x):
    layer = layers.Normalization()
    layer.adapt(x)
    return layer(given)


def vit():
    def body(x):
        x = layers.Reshape((16, 16))(layers.Conv2D(16, 2, 2)(layers.Rescaling(1 / 127.5, -1)(x)))
        return layers.Dense(5, "softmax")(layers.LayerNormalization()(block(block(Weight()(x)))[:, 0]))

    return built(np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3)).astype(np.uint8), body)


def raw_readings():
    x = normal(60, 12, 3) * np.float32([5, 0.5, 20]) + np.float32([350, 20, 100])

    def body(given):
        h = layers.Conv1D(16, 3, padding="same")(normalised(given, x))
        h = layers.GlobalAveragePooling1D()(block(h, "relu", is_pre_norm=False))
        return layers.Rescaling(5, 350)(layers.Dense(1)(h))

    return built(x, body)


def padded_text():
    random = np.random.default_rng(0)
    ids = random.integers(1, 80, (60, 12)) * (np.arange(12) < random.integers(3, 13, (60, 1)))

    def body(x):
        x = block(layers.Embedding(80, 16, mask_zero=True)(x), "relu", use_causal_mask=True)
        return layers.Dense(3)(layers.GlobalAveragePooling1D()(x))

    return built(ids.astype(np.int32), body)


def convolutions():
    def body(x):
        x = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(8, 3, 2, "same")(x)))
        x = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="swish")(x)
        x = layers.Concatenate()([layers.MaxPooling2D()(x), layers.AveragePooling2D(2)(x)])
        x = layers.Reshape((9, 32))(layers.ZeroPadding2D(((1, 0), (0, 1)))(x))
        x = layers.SeparableConv1D(16, 2, activation="leaky_relu")(x)
        x = layers.Conv1D(16, 3, padding="causal", dilation_rate=2, activation="tanh")(x)
        return layers.Dense(4)(layers.GlobalMaxPooling1D()(x + SelfAttention(2, 16)(x)[0]))

    return built(normal(60, 8, 8, 2), body)


def own_attention():
    def body(x):
        x = layers.Dense(16, "elu")(x)
        x += OwnAttention()(layers.RMSNormalization()(x))
        x += layers.GroupQueryAttention(4, 4, 2)(x, x)
        return layers.Dense(2, "sigmoid")(layers.Attention()([x, x])[:, -1])

    return built(normal(60, 10, 6), body)


MODELS = {one.__name__: one for one in (vit, raw_readings, padded_text, convolutions, own_attention)}

# Each follows a Dense layer on [batch, 6, 8].
STEPS = {
    **{
        name: layers.Activation(name)
        for name in [
            "gelu",
            "selu",
            "softplus",
            "mish",
            "hard_sigmoid",
            "hard_silu",
            "relu6",
            "softsign",
            "hard_tanh",
        ]
    },
    "tanh gelu": lambda x: ops.gelu(x, approximate=True),
    "prelu": lambda x: layers.PReLU(shared_axes=[1])(x),
    "group norm": lambda x: layers.GroupNormalization(2)(x),
    "unit norm": lambda x: layers.UnitNormalization()(x),
    "gate": lambda x: x[..., :4] * ops.sigmoid(x[..., 4:]),
    "pooling by attention": lambda x: ops.sum(x * layers.Softmax(1)(layers.Dense(1)(x)), 1),
    "largest of two": lambda x: layers.Maximum()([x[:, ::2], x[:, 1::2]]),
    "stack": lambda x: ops.stack(ops.unstack(x, axis=1)[:2], -1),
    "roll and pick": lambda x: ops.take(ops.roll(x, 2, 1), np.array([0, 1, 1, 4, 5]), 1),
    "repeat": lambda x: layers.RepeatVector(3)(layers.Flatten()(x)),
    "mixer": lambda x: layers.Dense(4)(layers.Permute((2, 1))(x)),
    "cross-attention": lambda x: layers.MultiHeadAttention(2, 4)(x[:, :2], x),
    "attention maps": lambda x: layers.MultiHeadAttention(2, 4)(x, x, return_attention_scores=True)[1],
    "patches": lambda x: layers.Dense(4)(ops.image.extract_patches(layers.Reshape((4, 4, 3))(x), 2)),
    "no last norm": lambda x: layers.Dense(2)(ops.mean(block(x, norm=layers.RMSNormalization), 1)),
}
