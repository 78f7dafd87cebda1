import keras
import numpy as np
from keras import layers, ops

from tests.zoo.parts import Entry, encoder, head, noise


def one_feature_classifier():
    x = series = keras.Input((48, 1))
    for _ in range(2):
        attended = layers.Dropout(0.25)(layers.MultiHeadAttention(4, 32, dropout=0.25)(x, x))
        residual = layers.LayerNormalization(epsilon=1e-6)(attended) + x
        hidden = layers.Conv1D(1, 1)(layers.Conv1D(4, 1, activation="relu")(residual))
        x = layers.LayerNormalization(epsilon=1e-6)(hidden) + residual
    x = layers.Dense(128, "relu")(layers.GlobalAveragePooling1D("channels_first")(x))
    return Entry(keras.Model(series, layers.Dense(2, "softmax")(x)), noise(48, 1))


def lstm_forecaster():
    draw, scale = noise(24, 6, mean=np.arange(6) * 200, spread=5), layers.Normalization()
    scale.adapt(draw(np.random.default_rng(0), 8))
    past = keras.Input((24, 6))
    steps, state, _ = layers.LSTM(32, return_sequences=True, return_state=True)(scale(past))
    queries = layers.LSTM(32, return_sequences=True)(layers.RepeatVector(4)(state))
    x = layers.Concatenate()([layers.AdditiveAttention()([queries, steps]), queries])
    return Entry(keras.Model(past, layers.TimeDistributed(layers.Dense(3))(x)), draw)


class Time2Vec(layers.Layer):
    def build(self, shape):
        self.frequency, self.phase = (self.add_weight((shape[-1], 16), "uniform") for _ in range(2))

    def call(self, x):
        waves = ops.sin(x[..., None] * self.frequency + self.phase)
        return ops.reshape(waves, (-1, x.shape[1], x.shape[2] * 16))


class Forecaster(keras.Model):
    def __init__(self):
        super().__init__()
        self.time, self.local = Time2Vec(), layers.Conv1D(64, 3, padding="causal", dilation_rate=2)
        self.attention, self.out = layers.GroupQueryAttention(16, 4, 2), layers.Dense(4)

    def call(self, x, training=False):
        mean, spread = ops.mean(x, 1, keepdims=True), ops.std(x, 1, keepdims=True)
        h = self.local(self.time((x - mean) / spread))
        h = h + self.attention(h, h, use_causal_mask=True, training=training)
        return self.out(h[:, -1]) * spread[:, 0] + mean[:, 0]


def subclassed_forecaster():
    model, draw = Forecaster(), noise(20, 4)
    model(draw(np.random.default_rng(0), 1))
    return Entry(model, draw)


def masked_sensor_readings():
    def draw(random, rows):
        return noise(16, 8)(random, rows) * (np.arange(16) < random.integers(4, 17, (rows, 1)))[..., None]

    steps = keras.Input((16, 64))
    block = keras.Model(steps, layers.MultiHeadAttention(4, 16)(steps, steps))
    stack = [layers.Masking(), layers.GaussianNoise(0.1), layers.Dense(64), block]
    return Entry(keras.Sequential([keras.Input((16, 8)), *stack, layers.LSTM(16), layers.Dense(3)]), draw)


def fourier_mixer():
    series = keras.Input((12, 8))
    x = layers.Dense(48)(series)
    x = layers.LayerNormalization()(x + ops.fft2((x, ops.zeros_like(x)))[0])
    return Entry(keras.Model(series, head(encoder(x))), noise(12, 8))
