"""Train a small attention classifier, export it as int8, and run the bundle.

Usage: python examples/keras_classifier.py BUNDLE [tflite|onnx]

The task is made up: a review is word ids padded with zeros. Even ids praise and odd ones blame, the
larger count wins, and id 1, "not", turns the verdict round.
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
    ids = random.integers(2, VOCABULARY, (count, LENGTH))
    ids *= np.arange(LENGTH) < random.integers(3, LENGTH + 1, (count, 1))
    ids[:, 0] = np.where(random.random(count) < 0.5, 1, ids[:, 0])
    praise = ((ids > 1) * (1 - 2 * (ids % 2))).sum(1) > 0
    return ids.astype(np.int32), (praise ^ (ids[:, 0] == 1)).astype(np.int64)


def build() -> keras.Model:
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(VOCABULARY, WIDTH, keras.initializers.RandomNormal(stddev=1), mask_zero=True)(ids)
    normed = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(4, 16)(normed, normed)])
    x = layers.GlobalAveragePooling1D()(layers.Dense(128, "gelu")(x))
    return keras.Model(ids, layers.Dense(2, "softmax", name="verdict")(x))


def main(bundle: str, format: str = "tflite") -> None:
    keras.utils.set_random_seed(0)
    (train, train_labels), (test, test_labels) = dataset(8000, seed=0), dataset(1000, seed=1)
    model = build()
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(train, train_labels, batch_size=64, epochs=4, verbose=0)

    result = attn_export.export(model, format=format, precision="int8", calibration=train[:256], out=bundle)
    print(f"exported to {result.bundle} at {result.parity.worst_snr_db:.1f} dB")

    deployed = attn_runtime.load(bundle)  # from here on, only numpy and an interpreter are needed
    for name, scores in (
        ("Keras", model.predict(test, verbose=0)),
        ("int8", deployed.run({"ids": test})["verdict"]),
    ):
        print(f"{name} accuracy on new sequences: {np.mean(scores.argmax(1) == test_labels):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
