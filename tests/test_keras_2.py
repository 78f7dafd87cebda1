"""Files that Keras 2 wrote, judged by Keras 2's own `predict`. Opening them does not use that package."""

import inspect
import json
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from attn_export.options import Options
from attn_export.sources.keras.saved.classes import _resembles
from attn_export.sources.keras.saved.rebuilding import UnknownClass, _Builder
from attn_export.sources.opening import open_source
from attn_runtime import AttnError
from tests import user_code
from tests.reference import normal, snr

IDS = (np.arange(1, 25).reshape(3, 8) * (np.arange(8) < [[8], [5], [2]])).astype("int32")
X = normal(3, 8, 16)
both_files = pytest.mark.parametrize("file", ["m.h5", "m.keras"])


def attend(x, memory=None, **call):
    return layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x if memory is None else memory, **call)


def transformer():
    x = given = tf_keras.Input((8, 16), name="x")
    x = layers.LayerNormalization(epsilon=1e-6)(x + attend(x, use_causal_mask=True))
    feed_forward = tf_keras.Sequential([layers.Dense(32, "gelu", kernel_regularizer="l2"), layers.Dense(16)])
    x = layers.GlobalAveragePooling1D()(layers.Add()([x, layers.Dropout(0.1)(feed_forward(x))]))
    return tf_keras.Model(given, layers.Dense(3, "softmax", name="topic")(x)), X


def masks():
    """Each output would differ under Keras 3's rules for masks."""
    ids = tf_keras.Input((None,), dtype="int32")
    x, plain = layers.Embedding(30, 16, mask_zero=True)(ids), layers.Embedding(30, 16)(ids)
    shifted = layers.Embedding(30, 16, mask_zero=True)(tf.roll(ids, 1, 1))
    outputs = [attend(x), attend(plain, x), attend(x + plain)]
    for merge in (layers.Add(), layers.Multiply(), layers.Maximum(), layers.Concatenate()):
        outputs += [layers.GlobalAveragePooling1D()(merge([x, other])) for other in (plain, shifted)]
    outputs.append(layers.GlobalAveragePooling1D()(layers.Concatenate(1)([x, shifted])))
    return tf_keras.Model(ids, [*outputs, layers.Attention()([x, x]), layers.LSTM(4)(x)]), IDS


def operators():
    x = given = tf_keras.Input((8, 16))
    x = (1.0 - attend(x) * 2) / np.arange(1, 17, dtype="float32") + layers.Embedding(8, 16)(tf.range(8))
    first, second = tf.split(tf.nn.gelu(x) ** 2, 2, axis=-1)
    x = tf.concat([first @ tf.transpose(second, [0, 2, 1]), -x[:, ::-1, 1::2]], -1)
    x = tf.reshape(x, [tf.shape(x)[0], 2, -1, tf.shape(x)[-1]])[:, 1, tf.newaxis]
    return tf_keras.Model(given, layers.Dense(3)(tf.reduce_mean(tf.cast(x, tf.float32), axis=(1, 2)))), X


def nested_shared_and_frozen():
    a, b = tf_keras.Input((8, 16)), tf_keras.Input((8, 16))
    frozen = layers.Dense(16, trainable=False)
    sides = [layers.BatchNormalization()(frozen(a)), layers.Dense(16)(b), layers.Dense(16)(a)]
    inner = tf_keras.Model([a, b], [attend(sides[0], sides[1]), sides[2]])
    given = {"left": tf_keras.Input((8, 16), name="left"), "right": tf_keras.Input((8, 16), name="right")}
    shared = layers.Dense(16, name="old/style")
    first, second = inner([shared(given["right"]), shared(given["left"])])
    return tf_keras.Model(given, {"again": inner([second, first])[0], "once": first}), {
        "left": X,
        "right": -X,
    }


def sequential():
    scale = layers.Normalization()
    scale.adapt(3 * X + 1)
    stack = [
        *(layers.Rescaling(2, input_shape=(8, 16)), scale, layers.Conv1D(16, 3, padding="causal")),
        *(layers.LeakyReLU(0.1), layers.SeparableConv1D(16, 2, padding="same"), layers.PReLU()),
        layers.Bidirectional(layers.GRU(8, recurrent_activation="hard_sigmoid", return_sequences=True)),
        layers.RNN([layers.LSTMCell(16), layers.SimpleRNNCell(16)], return_sequences=True),
        *(layers.TimeDistributed(layers.Dense(16, "swish")), layers.Reshape((4, 4, 8)), layers.RandomFlip()),
        *(
            layers.RandomRotation(0.1),
            layers.RandomZoom(0.1),
            layers.RandomContrast(0.1),
            layers.Resizing(6, 6),
        ),
        *(layers.DepthwiseConv2D(2), layers.BatchNormalization(), layers.Conv2DTranspose(4, 2), layers.ELU()),
        *(layers.ThresholdedReLU(0.01), layers.ZeroPadding2D(), layers.MaxPool2D(), layers.UpSampling2D()),
        *(
            layers.GroupNormalization(2),
            layers.SpatialDropout2D(0.1),
            layers.AveragePooling2D(),
            layers.Flatten(),
        ),
        *(layers.UnitNormalization(), layers.Dense(4), layers.Activation("hard_sigmoid")),
    ]
    return tf_keras.Sequential(stack), X


def saved(model, path):
    """With weights that all differ, so that none can take another's place."""
    for seed, weight in enumerate(model.weights):
        if isinstance(weight, tf.Variable) and weight.dtype.is_floating:
            values = 0.3 * normal(*weight.shape, seed=seed)
            weight.assign(1 + np.abs(values) if "variance" in weight.name else values)
    for layer in model.layers:
        layer.finalize_state()
    model.save(path)
    return path


def assert_same(model, path, x, **options):
    original = open_source(path, Options(seq_len=8, **options), None)
    named = x if isinstance(x, dict) else {original.signature.inputs[0].name: x}
    expected = tf.nest.flatten(model.predict(x, verbose=0))
    scores = [snr(*pair) for pair in zip(expected, original.expected(named).values(), strict=True)]
    assert min(scores) > 90, scores
    return original


@both_files
@pytest.mark.parametrize(
    "make",
    [
        masks,
        *(
            pytest.param(one, marks=pytest.mark.zoo)
            for one in (operators, nested_shared_and_frozen, sequential)
        ),
    ],
)
def test_it_computes_what_keras_2_did(tmp_path, file, make):
    model, x = make()
    assert_same(model, saved(model, tmp_path / file), x)


@pytest.mark.parametrize(("file", "format"), [("m.h5", "tflite"), ("m.keras", "onnx")])
def test_a_transformer_exports_without_keras_2(deploy, tmp_path, monkeypatch, file, format):
    model, x = transformer()
    path, expected = saved(model, tmp_path / file), model.predict(x, verbose=0)
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    deployed = deploy(path, format=format)
    assert snr(expected, deployed.run({"x": x})["topic"]) > 95
    assert any("multi_head_attention" in site for site in deployed.variant.sites)


@pytest.mark.zoo
def test_text_and_mixed_precision(deploy, tmp_path):
    texts, text = ["A fine film.", "not fine, not new"], tf_keras.Input((1,), dtype="string")
    vectorizer = layers.TextVectorization(output_sequence_length=6)
    vectorizer.adapt(texts)
    x = layers.Dense(16, dtype="mixed_float16")(layers.Embedding(10, 16)(vectorizer(text)))
    model = tf_keras.Model(text, layers.Dense(3, "softmax")(layers.Flatten()(attend(x))))
    answers = deploy(saved(model, tmp_path / "m.keras")).classify(texts)
    expected = model.predict(texts, verbose=0)
    assert [label for label, _ in answers] == [str(index) for index in expected.argmax(1)]
    np.testing.assert_allclose([score for _, score in answers], expected.max(1), atol=2e-3)


@both_files
def test_a_users_class_needs_its_code(tmp_path, file):
    class SelfAttention(layers.Layer):
        def __init__(self, num_heads, d_model):
            super().__init__()
            self.num_heads, self.d_model, self.depth = num_heads, d_model, d_model // num_heads
            self.wq, self.wk, self.wv, self.dense = (layers.Dense(d_model, name=name) for name in "qkvo")

        def get_config(self):
            return {"name": self.name, "num_heads": self.num_heads, "d_model": self.d_model}

        split, scores, call = (vars(user_code.SelfAttention)[name] for name in ("split", "scores", "call"))

    x = tf_keras.Input((8, 16))
    model = tf_keras.Model(x, SelfAttention(2, 16)(x))
    path = saved(model, tmp_path / file)
    with pytest.raises(AttnError, match="--custom-objects"):
        open_source(path, Options(), None)
    assert assert_same(model, path, X, standard_attention=True).is_one_layer


@pytest.mark.zoo
def test_every_stock_layer_is_known_by_its_settings():
    refused = set()
    for name, kind in inspect.getmembers(layers, inspect.isclass):
        if not issubclass(kind, layers.Layer) or name in (
            "AbstractRNNCell",
            "Discretization",
            "InputLayer",
            "Layer",
        ):
            continue
        for arguments in ((), (2,), (2, 2), (0.5,), (layers.LSTM(2),), (layers.GRUCell(2),), ("relu",)):
            try:
                config = kind(*arguments).get_config()
            except Exception:
                continue
            entry = {
                "class_name": kind.__name__,
                "config": json.loads(json.dumps(config, default=lambda one: one.tolist())),
            }
            try:
                _Builder({}, (2, 15)).layer(entry)
                assert not hasattr(keras.layers, name) or _resembles(entry, getattr(keras.layers, name)), name
            except (UnknownClass, ValueError):
                refused.add(name)
            break
    assert refused == {"LocallyConnected1D", "LocallyConnected2D"}


def test_a_weights_file(tmp_path):
    x = tf_keras.Input((8, 16))
    model = tf_keras.Model(x, attend(x))
    model.save_weights(tmp_path / "m.weights.h5")
    assert_same(model, tmp_path / "m.weights.h5", X, attention_weights=False)


@both_files
def test_a_lambda_is_not_run(tmp_path, file):
    model = tf_keras.Sequential([layers.Dense(2, input_shape=(4,)), layers.Lambda(lambda x: x * 2)])
    with pytest.raises(AttnError, match="Lambda"):
        open_source(saved(model, tmp_path / file), Options(), None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("__operators__.add", "io.write_file", "tf.io.write_file, which is not among the arithmetic"),
        ('"units": 32', '"units": 33', r"has shape \[16, 32\]; expected \[16, 33\]"),
        ('"use_bias": true', '"use_bias": false', "has 8 tensors; expected 4"),
        ('"use_causal_mask": true', '"training": true', "called with training=True"),
        ('"class_name": "Dropout"', '"class_name": "Mine"', "uses 'Mine'"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, old, new, message):
    with h5py.File(saved(transformer()[0], tmp_path / "m.h5"), "r+") as file:
        file.attrs["model_config"] = json.dumps(json.loads(file.attrs["model_config"].replace(old, new)))
    with pytest.raises(AttnError, match=message):
        open_source(tmp_path / "m.h5", Options(), None)


def test_a_live_object_is_sent_to_its_file(export):
    with pytest.raises(AttnError, match=r"from Keras 2: save it as \.h5"):
        export(transformer()[0])
