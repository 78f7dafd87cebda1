"""Saved Keras 3 models: every container, the user's own classes, and what is refused."""

import runpy
import sys

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers

from attn_export.options import Options
from attn_export.sources.keras.classes import _has_stock_settings
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests.conftest import assert_refused, cli
from tests.reference import normal, random_weights, snr

X = normal(2, 10, 16)
CLASSES = """
import keras

keras.config.set_dtype_policy("mixed_float16")

def squash(x):
    return x / (1 + keras.ops.abs(x))

class Block(keras.layers.Layer):
    def __init__(self, heads, **kwargs):
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(heads, 8, dtype="float32")

    def call(self, x):
        return x + self.attention(x, x)

class LayerNormalization(keras.layers.Layer):
    def build(self, shape):
        self.gamma, self.beta = (self.add_weight(shape[-1:], "normal") for _ in range(2))

    def call(self, x):
        return x * self.gamma + self.beta

class Dense(keras.layers.Dense):
    def call(self, x):
        return 2 * super().call(x)
"""


def answer(source, **options):
    original = open_source(source, Options(**options), None)
    return next(iter(original.expected({original.signature.inputs[0].name: X}).values()))


def stock_model():
    x = keras.Input((10, 16), name="x")
    joined = keras.ops.concatenate([x + layers.MultiHeadAttention(2, 8)(x, x), keras.ops.softmax(x * 2)], -1)
    return keras.Model(x, layers.Dense(4, name="y")(joined[:, 1:]))


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(CLASSES)
    defined = runpy.run_path(str(tmp_path / "mine.py"))
    keras.config.set_dtype_policy("float32")
    return defined


@pytest.mark.parametrize(("saved", "name"), [("m.keras", "M.KERAS"), ("m.h5", "M.H5"), ("m.h5", "old.keras")])
def test_a_file_goes_by_its_contents(tmp_path, saved, name):
    model = stock_model()
    model.save(tmp_path / saved)
    path = (tmp_path / saved).rename(tmp_path / name)
    assert snr(model(X), answer(path)) > 100
    assert open_source(path, Options(), None).name == path.stem


def test_a_folder_that_was_not_zipped(deploy, tmp_path):
    model = stock_model()
    model.save(tmp_path / "folder", zipped=False)
    assert snr(model(X), deploy(tmp_path / "folder").run(X)["y"]) > 100


def test_a_saved_model_is_refused_with_the_way_out(tmp_path):
    stock_model().export(tmp_path / "served", verbose=False)
    assert_refused(cli("tflite", tmp_path / "served"), "is a TensorFlow SavedModel", "model.save(")


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_custom_objects_from_a_python_file(deploy, own, tmp_path, file):
    stack = [own["Block"](2), own["LayerNormalization"](), layers.Activation(own["squash"], name="y")]
    model = keras.Sequential([keras.Input((10, 16)), *stack])
    model.save(tmp_path / file)
    deployed = deploy(tmp_path / file, custom_objects=tmp_path / "mine.py")
    assert snr(model(X), deployed.run(X)["y"]) > 100
    assert keras.config.dtype_policy().name == "float32"
    for lacking in ("Block", "squash"):
        with pytest.raises(AttnError, match=rf"uses '{lacking}'.*--custom-objects"):
            answer(tmp_path / file, custom_objects={key: own[key] for key in own.keys() - {lacking}})


@pytest.mark.parametrize(
    ("file", "name"),
    [("m.keras", "LayerNormalization"), ("m.h5", "LayerNormalization"), ("m.keras", "Dense")],
)
@pytest.mark.parametrize("wrap", [lambda layer: layer, layers.TimeDistributed], ids=["bare", "wrapped"])
def test_a_class_under_a_stock_name_is_not_taken_for_the_stock_one(own, tmp_path, file, name, wrap):
    model = keras.Sequential(
        [keras.Input((10, 16)), wrap(own[name](**{"units": 3} if name == "Dense" else {}))]
    )
    model.save(tmp_path / file)
    with pytest.raises(AttnError, match=rf"class '{name}' that is not Keras's.*--custom-objects"):
        answer(tmp_path / file)
    assert snr(model(X), answer(tmp_path / file, custom_objects=tmp_path / "mine.py")) > 100


def test_an_h5_file_cannot_show_a_subclass_under_its_parents_name_and_says_so(own, tmp_path):
    model = keras.Sequential([keras.Input((10, 16)), own["Dense"](3)])
    model.save(tmp_path / "m.h5")
    assert "only names of classes" in open_source(tmp_path / "m.h5", Options(), None).notes[0]
    assert snr(model(X), answer(tmp_path / "m.h5", custom_objects=tmp_path / "mine.py")) > 100


@pytest.mark.zoo
def test_stock_layers_resemble_themselves():
    checked = 0
    for kind in filter(lambda one: isinstance(one, type), vars(layers).values()):
        for arguments in ((), (2,), (2, 2), (2, 2, 2), (0.5,), (layers.LSTM(2),), (layers.GRUCell(2),)):
            try:
                config = kind(*arguments).get_config()
            except Exception:
                continue
            assert _has_stock_settings({"config": config}, kind), kind
            checked += 1
            break
    assert checked > 100


def test_a_keras_hub_file_without_that_package(tmp_path, monkeypatch):
    class Encoder(layers.Dense):
        __module__ = "keras_hub.layers"

    keras.Sequential([keras.Input((10, 16)), Encoder(4)]).save(tmp_path / "m.keras")
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(AttnError, match=r"keras-hub's Encoder.*'\.\[keras-hub\]'"):
        answer(tmp_path / "m.keras")


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"output_shape": (4, 5)}], ids=str)
def test_a_weights_file_of_stock_attention(tmp_path, settings):
    x, layer = keras.Input((10, 16)), layers.MultiHeadAttention(2, 8, bias_initializer="normal", **settings)
    keras.Model(x, layer(x, x)).save_weights(tmp_path / "m.weights.h5")
    wide = layers.MultiHeadAttention(2, 8, output_shape=settings.get("output_shape"))
    wide(X, X)
    wide.set_weights([one.astype("float32") for one in layer.get_weights()])
    assert snr(np.reshape(wide(X, X), (2, 10, -1)), answer(tmp_path / "m.weights.h5")) > 100


def test_bfloat16_in_an_npz_file(tmp_path):
    narrow = {name: one.astype(ml_dtypes.bfloat16) for name, one in random_weights(16, 16).items()}
    np.savez(tmp_path / "narrow.npz", **narrow)
    np.savez(tmp_path / "wide.npz", **{name: one.astype("float32") for name, one in narrow.items()})
    np.testing.assert_array_equal(*(answer(tmp_path / name, heads=2) for name in ("narrow.npz", "wide.npz")))
