"""Models with each kind of layer that computes in int8. Each function returns a model and samples."""

import keras
import numpy as np
from keras import layers

from tests.reference import normal

IDS = (
    np.random.default_rng(0).integers(1, 200, (32, 8)) * (np.arange(8) < np.arange(32)[:, None] % 6 + 3)
).astype(np.int32)


def built(shape, body, dtype="float32"):
    x = keras.Input(shape, dtype=dtype, name="x")
    return keras.Model(x, body(x))


def attend(h, **call):
    return layers.MultiHeadAttention(4, 16)(h, h, **call)


def convolutions():
    def body(x):
        h = layers.Conv2D(24, (3, 2), (2, 1), "same", activation="relu")(layers.Conv2D(24, 4, 4)(x))
        h = layers.Reshape((-1, 48))(
            layers.Conv2D(48, 2, padding="same", dilation_rate=2)(layers.Conv2D(48, 1)(h))
        )
        h = layers.Conv1D(32, 3, padding="causal", dilation_rate=2)(h)
        return layers.Conv1D(32, 2, 2)(layers.Conv1D(32, 3, 2, "same", use_bias=False)(h + attend(h)))

    return built((20, 16, 3), body), normal(32, 20, 16, 3)


def recurrent():
    def body(ids):
        h = layers.Embedding(200, 32, "normal", mask_zero=True)(ids)
        both = layers.Bidirectional(layers.LSTM(24, return_sequences=True, bias_initializer="normal"))(h)
        steps, state = layers.GRU(32, return_sequences=True, return_state=True, bias_initializer="normal")(
            both
        )
        return [steps, layers.GRU(32, go_backwards=True, use_bias=False)(h, initial_state=state)]

    return built((8,), body, "int32"), IDS


def several_axes():
    def body(x):
        h, scores = layers.MultiHeadAttention(2, 16)(x, x, return_attention_scores=True)
        return [layers.MultiHeadAttention(2, 16, attention_axes=2)(h, h), scores]

    return built((3, 4, 32), body), normal(32, 3, 4, 32)


def grouped_query_and_a_tied_head():
    table = layers.ReversibleEmbedding(200, 64, embeddings_initializer="normal", logit_soft_cap=5)

    def body(ids):
        h = layers.LayerNormalization()(table(ids))
        h = h + layers.GroupQueryAttention(16, 4, 2)(h, h, use_causal_mask=True)
        h = layers.EinsumDense("btnh,dnh->btd", (8, 64))(layers.EinsumDense("btd,ndh->btnh", (8, 2, 16))(h))
        return table(h, reverse=True)

    return built((8,), body, "int32"), IDS


MODELS = {one.__name__: one for one in (convolutions, recurrent, several_axes, grouped_query_and_a_tied_head)}
