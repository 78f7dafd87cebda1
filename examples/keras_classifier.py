"""Train a small attention classifier, export it as int8, and run the bundle.

Usage: python examples/keras_classifier.py BUNDLE

The task is made up: given token ids padded with zeros, does any token occur twice?
"""

import sys

import keras
import numpy as np
from keras import layers
from numpy.typing import NDArray

import attn_export
import attn_runtime

VOCABULARY, LENGTH, WIDTH = 40, 12, 64


def dataset(count: int, seed: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    random = np.random.default_rng(seed)
    ids = random.permuted(np.tile(np.arange(1, VOCABULARY), (count, 1)), axis=1)[:, :LENGTH]
    labels = random.integers(0, 2, count)
    ids[:, 1] = np.where(labels, ids[:, 0], ids[:, 1])  # the model has no positions, so where is no hint
    return (ids * (np.arange(LENGTH) < random.integers(3, LENGTH + 1, (count, 1)))).astype(np.int32), labels


def build() -> keras.Model:
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(VOCABULARY, WIDTH, keras.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 16)(x, x)]))
    x = layers.GlobalAveragePooling1D()(layers.Dense(128, "gelu")(x))
    return keras.Model(ids, layers.Dense(2, "softmax", name="repeats")(x))


def main(bundle: str) -> None:
    keras.utils.set_random_seed(0)
    (train, train_labels), (test, test_labels) = dataset(16_000, seed=0), dataset(1000, seed=1)
    model = build()
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(train, train_labels, batch_size=64, epochs=6, verbose=0)

    result = attn_export.export(model, precision="int8", calibration=train[:256], out=bundle)
    print(f"exported to {result.bundle} at {result.parity.worst_snr_db:.1f} dB")

    deployed = attn_runtime.load(bundle)  # from here on, only numpy and an interpreter are needed
    for name, scores in (
        ("Keras", model.predict(test, verbose=0)),
        ("int8", deployed.run({"ids": test})["repeats"]),
    ):
        print(f"{name} accuracy on new sequences: {np.mean(scores.argmax(1) == test_labels):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
