import keras
import tensorflow as tf
from keras import layers, ops

from tests.zoo.parts import Entry, encoder, head, noise


def keywords_from_a_mel_spectrogram():
    wave = keras.Input((2000,))
    mels = layers.MelSpectrogram(256, 128, sampling_rate=8000, num_mel_bins=32)(wave)
    x = layers.Dense(64)(layers.Rescaling(0.1)(layers.Permute((2, 1))(mels)))
    return Entry(keras.Model(wave, head(encoder(x))), noise(2000))


def keywords_from_tensorflow_stft():
    wave = keras.Input((1600,))
    spectrum = layers.Lambda(lambda x: tf.abs(tf.signal.stft(x, 200, 80, 256)) ** 0.5)(wave)
    x = layers.Dense(64)(layers.LayerNormalization()(spectrum))
    return Entry(keras.Model(wave, head(encoder(x))), noise(1600))


def sounds_from_an_stft_layer():
    wave = keras.Input((1024, 1))
    x = layers.Conv1D(64, 3, 2)(layers.STFTSpectrogram("log", 128, 64)(wave))
    return Entry(keras.Model(wave, head(encoder(x))), noise(1024, 1))


def conformer():
    features = keras.Input((None, 40))
    x = encoder(layers.Conv1D(64, 5, 2, "same", activation="relu")(features))
    gated = ops.glu(layers.Conv1D(128, 1)(layers.LayerNormalization()(x)))
    local = layers.BatchNormalization()(layers.DepthwiseConv1D(7, padding="same")(gated))
    x = layers.Bidirectional(layers.GRU(16, return_sequences=True))(x + ops.silu(local))
    return Entry(keras.Model(features, layers.Dense(30, "log_softmax")(x)), noise(24, 40))
