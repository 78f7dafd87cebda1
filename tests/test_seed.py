"""tests/seed.py exports as it is written. For files that Keras 2 saved with it, see test_keras_2.py."""

import json
import runpy

import keras
import pytest

import attn_export
import attn_runtime
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests.conftest import ROOT, cli
from tests.reference import normal, snr

SEED = ROOT / "tests/seed.py"
X = normal(2, 10, 16)


@pytest.mark.slow
def test_its_layer_by_name(tmp_path, format):
    source = f"{SEED}:self_attention"
    process = cli(format, source, "--int8", "--json", "--out", tmp_path / "bundle")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)  # what the script prints is not in there
    x = normal(2, 10, 512)
    assert attn_runtime.load(tmp_path / "bundle").run(x)["attention_weights"].shape == (2, 8, 10, 10)
    assert attn_export.check_data(tmp_path / "bundle", x, source=source).passed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SelfAttention", r"as a class that needs num_heads, d_model\. .* such as \S*:self_attention;"),
        ("make", "as a function that needs heads"),
        ("output", "no layer, model or function output"),
        ("absent", "no layer, model or function absent"),
        ("unbuilt", "has no weights yet. Call it once"),
    ],
)
def test_other_names_are_not_the_files_fault(tmp_path, name, message):
    more = "unbuilt = SelfAttention(2, 16)\nmake = lambda heads: SelfAttention(heads, 16)\n"
    (tmp_path / "seed.py").write_text(SEED.read_text() + more)
    with pytest.raises(AttnError, match=message) as caught:
        open_source(f"{tmp_path}/seed.py:{name}", Options(), None)
    assert "raised" not in str(caught.value)


@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
@pytest.mark.parametrize("as_dict", [False, True], ids=["file", "dict"])
def test_a_file_that_keras_3_saved_with_it(tmp_path, file, as_dict):
    kind, x = runpy.run_path(str(SEED))["SelfAttention"], keras.Input((10, 16), name="x")
    frozen = kind(2, 16)
    frozen.trainable = False
    model = keras.Model(x, kind(4, 16)(frozen(x)[0]))
    model.save(tmp_path / file)
    options = Options(custom_objects={"SelfAttention": kind} if as_dict else SEED)
    answers = open_source(tmp_path / file, options, None).expected({"x": X})
    assert min(map(snr, model(X), answers.values(), strict=True)) > 100


def test_a_model_named_in_a_script(tmp_path):
    more = "x = tf.keras.Input((10, 16), name='x')\nmodel = tf.keras.Model(x, Dense(3, name='y')(x))\n"
    (tmp_path / "seed.py").write_text(SEED.read_text() + more)
    first, second = (open_source(f"{tmp_path}/seed.py:model", Options(), None) for _ in range(2))
    assert snr(first.expected({"x": X})["y"], second.expected({"x": X})["y"]) > 100
