"""Files that Keras 2 wrote, judged by Keras 2's own `predict`."""

import inspect
import json
import os
import runpy
import zipfile
from contextlib import closing

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import attn_export
import attn_runtime
from attn_export.options import Options
from attn_export.sources.keras.classes import _has_stock_settings
from attn_export.sources.keras2 import process
from attn_export.sources.keras2.builder import UnknownClass, _Builder
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests import keras_2_code, user_code
from tests.conftest import ROOT, assert_refused, cli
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


def initial_states():
    ids = tf_keras.Input((8,), dtype="int32")
    x = layers.Embedding(30, 16, mask_zero=True)(ids)
    memory, h, c = layers.LSTM(4, return_sequences=True, return_state=True)(x)
    decoded = layers.LSTM(4, return_sequences=True)(x, initial_state=[h, c])
    others = layers.GRU(4)(x, initial_state=h), layers.Bidirectional(layers.GRU(4))(x, initial_state=[h, c])
    return tf_keras.Model(ids, [layers.Attention()([decoded, memory]), *others]), IDS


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
    """Both the judge and the rebuilt model, from which the file is converted."""
    with closing(open_source(path, Options(**{"seq_len": 8} | options), None)) as original:
        named = x if isinstance(x, dict) else {original.signature.inputs[0].name: x}
        expected = tf.nest.flatten(model.predict(x, verbose=0))
        for answers in (original.expected(named), original.run(original.forward, named)):
            scores = [snr(*pair) for pair in zip(expected, answers.values(), strict=True)]
            assert min(scores) > 90, scores
    return original


@pytest.fixture
def children(monkeypatch):
    """The processes that were started to judge."""
    started, start = [], process.Keras2Process.__init__

    def noted(self, label):
        start(self, label)
        started.append(self)  # which also keeps the garbage collector from ending it

    monkeypatch.setattr(process.Keras2Process, "__init__", noted)
    return started


def have_ended(children):
    return [one.child.returncode is not None and not one.folder.exists() for one in children]


@both_files
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(masks, marks=pytest.mark.slow),
        *(
            pytest.param(one, marks=pytest.mark.zoo)
            for one in (initial_states, operators, nested_shared_and_frozen, sequential)
        ),
    ],
)
def test_it_computes_what_keras_2_did(tmp_path, file, make):
    model, x = make()
    assert_same(model, saved(model, tmp_path / file), x)


@pytest.mark.parametrize(
    ("file", "format"), [("m.h5", "tflite"), pytest.param("m.keras", "onnx", marks=pytest.mark.slow)]
)
def test_a_transformer_exports(deploy, tmp_path, children, file, format):
    model, x = transformer()
    deployed = deploy(saved(model, tmp_path / file), format=format)
    assert snr(model.predict(x, verbose=0), deployed.run({"x": x})["topic"]) > 95
    assert any("multi_head_attention" in site for site in deployed.variant.sites)
    assert have_ended(children) == [True]


def text_model(*stack):
    ids = tf_keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(30, 16, mask_zero=True)(ids)
    for layer in stack:
        x = layer(x)
    return tf_keras.Model(ids, layers.GlobalAveragePooling1D(name="y")(x))


@pytest.mark.slow
@pytest.mark.parametrize(("file", "as_dict"), [("m.h5", False), ("m.keras", True)])
def test_the_textbook_encoder_then_identity(export, tmp_path, children, file, as_dict):
    """Identity drops the mask, so the mean reads what attention gave the padded positions."""
    model = text_model(keras_2_code.Encoder(16), layers.Identity())
    custom = {"Encoder": keras_2_code.Encoder} if as_dict else keras_2_code.__file__
    bundle = export(saved(model, tmp_path / file), custom_objects=custom, seq_len=8).bundle
    deployed = attn_runtime.load(bundle)
    assert min(map(snr, model.predict(IDS, verbose=0), deployed.run(IDS)["y"], strict=True)) > 90
    with pytest.raises(AttnError):
        deployed.run(IDS[:, :5])
    assert attn_export.check_data(bundle, IDS, custom_objects=custom).passed
    assert have_ended(children) == [True, True]


@pytest.mark.slow
def test_random_crop_and_a_given_normalization(deploy, tmp_path, format):
    image, x = tf_keras.Input((32, 48, 3)), normal(3, 32, 48, 3)
    cropped = layers.RandomCrop(24, 24)(layers.Normalization(mean=0.1, variance=2.0)(image))
    model = tf_keras.Model(image, layers.Conv2D(4, 3, name="y")(cropped))
    deployed = deploy(saved(model, tmp_path / "m.h5"), format=format)
    assert snr(model.predict(x, verbose=0), deployed.run(x)["y"]) > 90


@pytest.mark.slow
def test_a_layer_that_differs_is_named(tmp_path):
    path = saved(text_model(layers.Dense(4), keras_2_code.Bounded(name="odd")), tmp_path / "m.keras")
    refusal = cli("onnx", path, "--custom-objects", keras_2_code.__file__, "--seq-len", 8, cwd=tmp_path)
    assert_refused(refusal, "first layer that computes something else is 'odd' (Bounded)")


@pytest.mark.slow
def test_a_mask_that_differs_is_found_without_padding_in_the_data(export, tmp_path, children):
    path = saved(text_model(keras_2_code.Scaled(name="odd"), layers.Dense(4)), tmp_path / "m.h5")
    with pytest.raises(AttnError, match=r"'odd' \(Scaled\), which hands on another mask"):
        export(path, custom_objects=keras_2_code.__file__, calibration=np.tile(IDS[:1], (8, 1)))
    assert have_ended(children) == [True]


@pytest.mark.slow
def test_one_layer_of_a_model(tmp_path):
    x, second = tf_keras.Input((8, 16)), layers.MultiHeadAttention(2, 8, dropout=0.1)
    path = saved(tf_keras.Model(x, second(*[attend(x)] * 2)), tmp_path / "m.h5")
    keep = IDS != 0
    with closing(open_source(path, Options(layer=1, causal=True, padding_mask=True), None)) as original:
        answer = original.expected({"x": X, "mask": keep.astype("int32")})["output"]
    assert snr(second(X, X, attention_mask=keep[:, None], use_causal_mask=True), answer) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "library"), [("m.h5", "tensorflow.keras"), ("m.keras", "keras"), ("m.keras", "tf_keras")]
)
def test_the_seed(tmp_path, file, library):
    for name, imported in (("saver.py", "tf_keras"), ("seed.py", library)):
        (tmp_path / name).write_text(
            (ROOT / "tests/seed.py").read_text().replace("tensorflow.keras", imported)
        )
    x, layer = tf_keras.Input((8, 16)), runpy.run_path(str(tmp_path / "saver.py"))["SelfAttention"](2, 16)
    model = tf_keras.Model(x, layer(x))
    assert_same(model, saved(model, tmp_path / file), X, custom_objects=tmp_path / "seed.py")


@pytest.mark.slow
def test_attention_read_no_masks_before_2_10(tmp_path):
    ids = tf_keras.Input((8,), dtype="int32")
    model = tf_keras.Model(ids, layers.GlobalAveragePooling1D()(attend(layers.Embedding(30, 16)(ids))))
    with h5py.File(saved(model, tmp_path / "m.h5"), "r+") as file:
        file.attrs["keras_version"] = "2.9.0"
        file.attrs["model_config"] = file.attrs["model_config"].replace('zero": false', 'zero": true')
    assert_same(model, tmp_path / "m.h5", IDS)


@pytest.mark.slow
def test_a_judge_that_dies_is_reported(tmp_path, children):
    original = open_source(saved(transformer()[0], tmp_path / "m.h5"), Options(), None)
    os.kill(children[0].child.pid, 9)
    with closing(original), pytest.raises(AttnError, match=r"tf-keras, which judges .* ended with status -9"):
        original.expected({"x": X})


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


@pytest.mark.slow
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
                _Builder({}).layer(entry)
                assert not hasattr(keras.layers, name) or _has_stock_settings(
                    entry, getattr(keras.layers, name)
                ), name
            except UnknownClass, ValueError:
                refused.add(name)
            break
    assert refused == {"LocallyConnected1D", "LocallyConnected2D"}


def test_a_weights_file(tmp_path):
    x = tf_keras.Input((8, 16))
    model = tf_keras.Model(x, attend(x))
    model.save_weights(tmp_path / "m.weights.h5")
    assert_same(model, tmp_path / "m.weights.h5", X, attention_weights=False)


@both_files
def test_a_lambda_is_not_run(tmp_path, children, file):
    model = tf_keras.Sequential([layers.Dense(2, input_shape=(4,)), layers.Lambda(lambda x: x * 2)])
    with pytest.raises(AttnError, match="Lambda"):
        open_source(saved(model, tmp_path / file), Options(), None)
    assert not children


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ({"class_name": "Lambda", "config": {}}, "Lambda"),
        ({"module": "json", "class_name": "JSONDecoder", "config": {}}, "uses 'JSONDecoder'"),
        ({"module": "keras.utils", "class_name": "function", "config": "normalize"}, "uses 'normalize'"),
        ({"class_name": "TFOpLambda", "config": {"function": "print"}}, "tf.print, which is not among"),
    ],
)
def test_nor_is_code_in_the_settings_of_a_users_class(tmp_path, children, inner, message):
    model = tf_keras.Sequential([tf_keras.Input((4,)), keras_2_code.Bounded()])
    with zipfile.ZipFile(saved(model, tmp_path / "own.keras")) as own:
        files = {name: own.read(name) for name in own.namelist()}
    config = json.loads(files["config.json"])
    config["config"]["layers"][1]["config"]["inner"] = inner
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as copy:
        for name, content in (files | {"config.json": json.dumps(config)}).items():
            copy.writestr(name, content)
    with pytest.raises(AttnError, match=message):
        open_source(tmp_path / "m.keras", Options(custom_objects=keras_2_code.__file__), None)
    assert not children


def test_a_class_that_the_judge_cannot_import(tmp_path):
    class Local(layers.Dense):
        pass

    path = saved(tf_keras.Sequential([tf_keras.Input((4,)), Local(2)]), tmp_path / "m.h5")
    with pytest.raises(AttnError, match=r"cannot import 'Local'\. Define it at the top level"):
        open_source(path, Options(custom_objects={"Local": Local}), None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("__operators__.add", "io.write_file", "tf.io.write_file, which is not among the arithmetic"),
        ('"units": 32', '"units": 33', r"has shape \[16, 32\]; expected \[16, 33\]"),
        ('"use_bias": true', '"use_bias": false', "has 8 tensors; expected 4"),
        ('"use_causal_mask": true', '"training": true', "called with training=True"),
        ('"class_name": "Dropout"', '"class_name": "Mine"', "uses 'Mine'"),
        ('"class_name": "Dropout"', '"class_name": "LocallyConnected1D"', "has no LocallyConnected1D"),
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
