"""Train a small classifier of raw sensor readings, and write it as a C header for TFLite Micro.

python examples/microcontroller.py BUNDLE_FOLDER
"""

import sys

import keras
import numpy as np
from keras import layers

import attn_export
import attn_runtime

WINDOW, WIDTH, SPEEDS = 48, 32, 4
random = np.random.default_rng(0)


def vibrations(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Three axes of an accelerometer on a motor, in m/s2 and with gravity; and the motor's speed."""
    speeds = random.integers(SPEEDS, size=count)
    angles = 0.3 * (speeds[:, None, None] + 1) * np.arange(WINDOW)[:, None] + random.uniform(
        0, 7, (count, 1, 3)
    )
    return (0.3 * np.sin(angles) + random.normal([0, 0, 9.8], 0.3, angles.shape)).astype(np.float32), speeds


keras.utils.set_random_seed(0)
history, speeds = vibrations(1000)
normalise = layers.Normalization()
normalise.adapt(history)
readings = keras.Input((WINDOW, 3), name="readings")
x = layers.Conv1D(WIDTH, 8, strides=2, activation="gelu")(normalise(readings))
normed = layers.LayerNormalization()(x)
x += layers.MultiHeadAttention(2, WIDTH // 2)(normed, normed)
x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
model = keras.Model(readings, layers.Dense(SPEEDS, "softmax", name="speed")(x))
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
model.fit(history, speeds, epochs=2, verbose=0)

result = attn_export.export(model, precision="integer-only", calibration=history[:300], out=sys.argv[1])
header = attn_export.write_header(result.bundle)

new, answers = vibrations(500)
for name, scores in (("Keras", model(new)), ("integers", attn_runtime.load(result.bundle).run(new)["speed"])):
    print(f"{name}: {np.mean(np.argmax(scores, 1) == answers):.1%} right")
print(f"Wrote {header}")
