"""A file gives the answers of the Keras that saved it, whichever Keras opens it, or it is refused."""

import json
import os
import sys
import zipfile

import keras
import numpy as np
import pytest
import tf_keras

import attn_runtime
from attn_export.options import Options
from attn_export.sources.keras.releases import SUPPORTED
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests import stock_layers
from tests.conftest import ROOT, run
from tests.reference import snr

RELEASES = [".".join(map(str, one)) for one in SUPPORTED]
# (saver, opener): the cases that are refused, each with every variant of it. All others must be the same.
OLDER = {"LocallyConnected1D", "LocallyConnected2D", "BatchNormalization.forced", "MultiHeadAttention.axes"}
REFUSED = {
    ("2", "3.15"): OLDER | {"StackedRNNCells+mask"},
    ("2", "3.16"): OLDER | {"StackedRNNCells+mask"},
    ("3.15", "3.16"): {"Activation.sparsemax"},
    ("3.16", "3.15"): {
        "Activation.sparsemax",
        "BatchNormalization.forced",
        "Mosaic",
        "TernaryDense",
        "GroupedQueryAttention",
        "GroupedQueryAttention.scores",
    },
}


def python(release, *words):
    folder = ROOT / ".venv-keras" / release
    if release != "2" and not folder.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test-slow` installs each Keras")
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = {"PYTHONPATH": path, "TF_USE_LEGACY_KERAS": "1" if release == "2" else "0"}
    process = run(sys.executable, *words, cwd=ROOT, env=os.environ | settings)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("library", [keras, tf_keras], ids=lambda one: one.__name__)
def test_every_stock_layer_has_a_case(library):
    known = {name.split(".")[0] for name in stock_layers.CASES}
    known.update(" ".join(stock_layers.NOT_COVERED.values()).split())
    assert set(stock_layers.stock_classes(library)) <= known


def test_the_releases_that_may_be_installed_are_known():
    oldest, (major, minor) = RELEASES[0], SUPPORTED[-1]
    assert f'"keras>={oldest},<{major}.{minor + 1}"' in (ROOT / "pyproject.toml").read_text()
    assert f"KERAS_RELEASES := {' '.join(RELEASES)}\n" in (ROOT / "Makefile").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("saver", ["2", *RELEASES])
def test_every_stock_layer(tmp_path, saver):
    python(saver, "-m", "tests.stock_layers", "save", "tf_keras" if saver == "2" else "keras", tmp_path)
    assert json.loads((tmp_path / "uncovered.json").read_text()) == []
    for opener in (one for one in RELEASES if one != saver):
        (outcomes,) = json.loads(python(opener, "-m", "tests.stock_layers", "open", tmp_path)).values()
        refused = REFUSED.get((saver, opener), set())
        expected = {name: "refused" if {name, name.split("+")[0]} & refused else "same" for name in outcomes}
        assert {name: one for name, one in outcomes.items() if not one.startswith(expected[name])} == {}


BIDIRECTIONAL = """
import importlib, sys, numpy as np
keras, folder = importlib.import_module(sys.argv[1]), sys.argv[2]
layers, ids = keras.layers, np.arange(1, 25).reshape(3, 8) * (np.arange(8) < [[8], [5], [2]])
model = keras.Sequential([
    keras.Input((8,), dtype="int32"), layers.Embedding(30, 8, "normal", mask_zero=True),
    layers.Bidirectional(layers.LSTM(8, return_sequences=True)), layers.GlobalAveragePooling1D(),
])
model.save(f"{folder}/m.keras")
np.savez(f"{folder}/answers.npz", ids=ids.astype("int32"), y=model.predict(ids, verbose=0))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "opener", "format"),
    [("2", "3.16", "onnx"), ("3.15", "3.16", "tflite"), ("3.16", "3.15", "onnx")],
)
def test_a_masked_bidirectional_lstm_exports(tmp_path, saver, opener, format):
    python(saver, "-c", BIDIRECTIONAL, "tf_keras" if saver == "2" else "keras", tmp_path)
    python(opener, "-m", "attn_export", format, tmp_path / "m.keras", "--out", tmp_path / "bundle")
    recorded = np.load(tmp_path / "answers.npz")
    (answers,) = attn_runtime.load(tmp_path / "bundle").run(recorded["ids"]).values()
    assert min(map(snr, recorded["y"], answers, strict=True)) > 90


@pytest.mark.slow
def test_attention_from_before_3_10_exports(deploy, tmp_path, format):
    """Its padded queries got equal weights, as in Keras 2."""

    def model_in(library):
        ids = library.Input((8,), dtype="int32")
        x = library.layers.Embedding(30, 8, "normal", mask_zero=True)(ids)
        attention = library.layers.MultiHeadAttention(2, 4, dropout=0.1)
        return library.Model(ids, attention(x, x, return_attention_scores=True))

    model, older = model_in(keras), model_in(tf_keras)
    older.set_weights(model.get_weights())
    ids = (np.arange(1, 25).reshape(3, 8) * (np.arange(8) < [[8], [5], [2]])).astype("int32")
    answers = deploy(saved_as("3.7.0", model, tmp_path / "m.keras"), format=format).run(ids)
    assert min(map(snr, older.predict(ids, verbose=0), answers.values(), strict=True)) > 90


def saved_as(release, model, path):
    model.save(path.with_name("own.keras"))
    with zipfile.ZipFile(path.with_name("own.keras")) as own, zipfile.ZipFile(path, "w") as copy:
        for name in own.namelist():
            copy.writestr(
                name, json.dumps({"keras_version": release}) if "metadata" in name else own.read(name)
            )
    return path


def test_a_release_that_is_newer_than_we_know(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    with pytest.raises(AttnError, match=r"saved by Keras 3\.99.* Upgrade attn-export"):
        open_source(saved_as("3.99.0", model, tmp_path / "m.keras"), Options(), None)


def test_a_refusal_names_the_layer_and_the_release_to_install(tmp_path):
    other = next(one for one in RELEASES if not keras.__version__.startswith(one))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "sparsemax", name="head")])
    with pytest.raises(
        AttnError, match=rf"layer 'head' .* sparsemax\. Run `pip install 'keras=={other}\.\*'`"
    ):
        open_source(saved_as(f"{other}.0", model, tmp_path / "m.keras"), Options(), None)
