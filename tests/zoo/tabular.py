import keras
import numpy as np
from keras import layers, ops

from tests.zoo.parts import Entry, encoder, named, noise, tokens


def _choice(values, *shape):
    return lambda random, rows: random.choice(values, (rows, *shape))


def tab_transformer():
    given = {name: keras.Input((), dtype="int32", name=name) for name in ("education", "job", "region")}
    columns = ops.stack([layers.Embedding(12, 32, "normal")(one) for one in given.values()], 1)
    x = layers.Flatten()(encoder(columns + layers.Embedding(3, 32)(ops.arange(3))))
    given["age"] = keras.Input((), name="age")
    age = layers.Normalization(mean=40, variance=100)(ops.expand_dims(given["age"], -1))
    x = layers.Dense(96, "selu")(layers.BatchNormalization()(layers.Concatenate()([x, age])))
    draws = dict.fromkeys(given, _choice(np.arange(12, dtype="int32"))) | {"age": noise(mean=40, spread=10)}
    return Entry(keras.Model(given, layers.Dense(1, "sigmoid")(x)), named(**draws))


def lookups_and_buckets():
    codes = [1010, 2020, 75, 31337, -4]
    given = {"code": keras.Input((4,), dtype="int64", name="code"), "size": keras.Input((2,), name="size")}
    known = layers.IntegerLookup(vocabulary=codes)(given["code"])
    buckets = layers.Discretization([-1.0, 0.0, 0.5, 1.0])(given["size"])
    x = layers.Concatenate(1)([layers.Embedding(6, 64, "normal")(one) for one in (known, buckets)])
    counts = layers.CategoryEncoding(5, "multi_hot")(buckets)
    x = layers.Concatenate()([layers.GlobalMaxPooling1D()(encoder(x)), counts])
    return Entry(keras.Model(given, layers.Dense(3)(x)), named(code=_choice([*codes, 9], 4), size=noise(2)))


def next_item_recommender():
    history = keras.Input((10,), dtype="int32")
    x = encoder(layers.Embedding(200, 64, "normal")(history), use_causal_mask=True)
    scores, items = ops.top_k(layers.Dense(200)(layers.UnitNormalization()(x[:, -1])), 3)
    return Entry(keras.Model(history, {"items": items, "scores": scores}), tokens(10))
