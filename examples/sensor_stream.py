"""Train a small forecaster, export it with a cache, and watch an endless signal for surprises.

python examples/sensor_stream.py BUNDLE_FOLDER
"""

import sys

import keras
import numpy as np
from keras import layers

import attn_export
import attn_runtime

WINDOW, WIDTH = 48, 48
random = np.random.default_rng(0)


def waves(count: int, length: int) -> np.ndarray:
    rates, phases = random.uniform(0.2, 0.5, (count, 1, 1)), random.uniform(0, 7, (count, 1, 1))
    clean = np.sin(rates * np.arange(length)[:, None] + phases)
    return (clean + random.normal(0, 0.02, clean.shape)).astype(np.float32)


keras.utils.set_random_seed(0)
readings = keras.Input((WINDOW, 1), name="reading")
x = layers.Conv1D(WIDTH, 4, padding="causal", activation="gelu")(readings)
x += layers.MultiHeadAttention(4, WIDTH // 4)(x, x, use_causal_mask=True)
forecaster = keras.Model(readings, layers.Dense(1, name="next")(x))
forecaster.compile(keras.optimizers.Adam(5e-3), "mse")
history = waves(1024, WINDOW + 1)
forecaster.fit(history[:, :-1], history[:, 1:], epochs=5, verbose=0)

attn_export.export(forecaster, precision="int8", stream=True, calibration=waves(64, WINDOW), out=sys.argv[1])

# From here on, only the runtime is needed.
stream, signal = attn_runtime.load(sys.argv[1]).stream(window=WINDOW), waves(1, 1000)
signal[:, 700] += 1
forecasts = [stream.feed(signal[:, at : at + 1])["next"].item() for at in range(999)]
surprises = np.abs(signal[0, 1:, 0] - forecasts)
print(f"The first surprise after settling is at reading {np.flatnonzero(surprises[8:] > 0.6)[0] + 9}.")
