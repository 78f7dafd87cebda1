"""One Keras layer, live or in a file. The user's own object is the judge."""

import json
import re
import zipfile

import keras
import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests import user_code
from tests.reference import normal, snr
from tests.user_code import wrapped

X = normal(2, 10, 64)


def built(layer):
    layer(X, X) if isinstance(layer, keras.layers.MultiHeadAttention) else layer(X)
    return layer


def opened(source, **options):
    return open_source(source, Options(**options), None)


@pytest.mark.parametrize("kind", [user_code.SelfAttention, attn_export.SelfAttention])
def test_a_live_layer(deploy, format, kind):
    layer = built(kind(4, 64))
    before = np.asarray(layer(X)[0])
    assert snr(before, deploy(layer, format=format, precision="int8").run(X)["output"]) > 30
    np.testing.assert_array_equal(layer(X)[0], before)


def test_masks_can_be_added_to_a_users_layer(deploy):
    layer = built(user_code.SelfAttention(4, 64))
    assert snr(layer(X[:, :6])[0], deploy(layer, padding_mask=True).run(X[:, :6])["output"]) > 100


@pytest.mark.parametrize(
    "config", [{"key_dim": 24, "use_bias": False}, {"key_dim": 8, "value_dim": 20, "output_shape": (5, 7)}]
)
def test_stock_attention(deploy, format, config):
    layer = built(keras.layers.MultiHeadAttention(3, bias_initializer="normal", **config))
    expected = np.reshape(layer(X[:, :7], X[:, :7], use_causal_mask=True), (2, 7, -1))
    model = deploy(layer, format=format, precision="int8", causal=True, padding_mask=True)
    assert snr(expected, model.run(X[:, :7])["output"]) > 30


@pytest.mark.parametrize("kind", [user_code.OtherScale, user_code.Rotary])
def test_look_alikes_are_refused_alone_and_exact_in_a_model(deploy, kind):
    layer = built(kind(4, 64))
    with pytest.raises(AttnError, match="not standard scaled dot-product"):
        opened(layer)
    assert snr(layer(X)[0], next(iter(deploy(wrapped(layer)).run(X).values()))) > 100


def test_unusable_objects():
    broken = built(attn_export.SelfAttention(4, 64))
    broken.wk.bias.assign(np.full(64, np.nan))
    for source, message in (
        (user_code.SelfAttention(4, 64), "no weights yet"),
        (object(), "expected a Keras"),
        (broken, "wk/bias holds NaN"),
    ):
        with pytest.raises(AttnError, match=message):
            attn_export.export(source)


@pytest.mark.parametrize("file", ["m.keras", "m.h5", "m.weights.h5"])
@pytest.mark.parametrize("kind", [user_code.SelfAttention, attn_export.SelfAttention])
def test_saved_self_attention(export, tmp_path, file, kind):
    layer = kind(4, 64)
    model = wrapped(layer)
    model.save_weights(tmp_path / file) if "weights" in file else model.save(tmp_path / file)
    vouched = {"heads": 4} if "weights" in file else {"standard_attention": kind is user_code.SelfAttention}
    result = export(tmp_path / file, **vouched)
    assert snr(layer(X)[0], attn_runtime.load(result.bundle).run({"x": X})["output"]) > 100
    assert kind is attn_export.SelfAttention or re.search(
        "holds no code|as --standard-attention asks", result.notes[0]
    )


def test_unregistered_self_attention_inside_a_model(deploy, tmp_path, format):
    ids = keras.Input((10,), dtype="int32", name="ids")
    x = keras.layers.Embedding(50, 64, "normal", mask_zero=True)(ids)
    model = keras.Model(ids, keras.layers.Dense(5, name="tags")(user_code.SelfAttention(4, 64)(x)[0]))
    model.save(tmp_path / "m.keras")
    feed = np.array([[4, 9, 7, 1, 0, 0, 0, 0, 0, 0]])
    deployed = deploy(tmp_path / "m.keras", format=format, standard_attention=True)
    assert snr(model(feed), deployed.run(feed)["tags"]) > 100


def test_stock_attention_from_a_weights_file(tmp_path):
    layer, x = keras.layers.MultiHeadAttention(3, 8, 12, bias_initializer="normal"), keras.Input((10, 64))
    keras.Model(x, layer(x, x)).save_weights(tmp_path / "m.weights.h5")
    assert snr(layer(X, X), opened(tmp_path / "m.weights.h5").expected({"x": X})["output"]) > 100


@pytest.mark.parametrize("file", ["m.keras", "m.h5", "m.weights.h5"])
def test_other_classes_in_files_are_refused(tmp_path, file):
    class SelfAttention(user_code.SelfAttention):
        def build(self, shape):
            self.temperature = self.add_weight(shape=())

    for layer in (user_code.OtherScale(4, 64), SelfAttention(4, 64)):
        model = wrapped(layer)
        model.save_weights(tmp_path / file) if "weights" in file else model.save(tmp_path / file)
        with pytest.raises(AttnError, match=r"model\.py:build|--custom-objects"):
            opened(tmp_path / file, heads=4, standard_attention="weights" not in file)


def test_an_extra_config_key_is_refused(tmp_path):
    wrapped(user_code.SelfAttention(4, 64)).save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as old, zipfile.ZipFile(tmp_path / "n.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"][1]["config"]["scale"] = 2
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(AttnError, match="its config has scale"):
        opened(tmp_path / "n.keras", standard_attention=True)


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_code_in_a_file_is_not_run(tmp_path, file):
    keras.Sequential([keras.Input((4, 8)), keras.layers.Dense(8), keras.layers.Lambda(lambda x: x * 2)]).save(
        tmp_path / file
    )
    with pytest.raises(AttnError, match="Lambda"):
        opened(tmp_path / file)


def test_a_function_as_the_source(export, tmp_path):
    result = export(f"{user_code.__file__}:tutorial_classifier")
    assert result.models[0].sites
    with pytest.raises(AttnError, match=r"from Python code\. Name it with --source"):
        attn_export.check_data(result.bundle, np.ones((2, 12)))
    (tmp_path / "m.py").write_text("def build():\n    return 1 / 0\n")
    for name, message in (("build", "raised ZeroDivisionError"), ("other", "or function other")):
        with pytest.raises(AttnError, match=message):
            opened(f"{tmp_path}/m.py:{name}")


def test_picking_a_layer_out_of_a_model():
    x, memory = keras.Input((10, 64)), keras.Input((5, 64))
    own, cross = (keras.layers.MultiHeadAttention(4, 16, name=name) for name in ("own", "cross"))
    model = keras.Model([x, memory], cross(own(x, x, use_causal_mask=True), memory))
    for layer in ("own", 0):
        assert (
            snr(own(X, X, use_causal_mask=True), opened(model, layer=layer).expected({"x": X})["output"])
            > 100
        )
    for options, message in (
        ({"layer": "cross"}, "cross-attention"),
        ({"layer": "gone"}, "0  own\n  1  cross"),
        ({"causal": True}, "pick a layer with --layer"),
    ):
        with pytest.raises(AttnError, match=message):
            opened(model, **options)
