import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_runtime import AttnError
from attn_runtime.commands import tuner
from attn_runtime.device import system
from attn_runtime.verify.device_check import check_model
from tests.conftest import OLD_PYTHON, ROOT, assert_refused, contents, needs_old_python, run, runtime_cli
from tests.int8_models import several_axes
from tests.reference import attention, normal, random_weights, snr

X = normal(2, 10, 64)


@pytest.fixture(scope="module")
def model(shared_bundle):
    return attn_runtime.load(shared_bundle)


@pytest.mark.parametrize(
    "form",
    [X.astype(np.float64), np.asfortranarray(X), np.repeat(X, 2, -1)[..., ::2], X.astype(">f4"), X.tolist()],
    ids=range(5),
)
def test_any_layout_gives_the_same_result(model, form):
    np.testing.assert_array_equal(model.run({"x": form})["output"], model.run(X)["output"])


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_any_batch_size(model, rows):
    x = normal(rows, 10, 64)
    assert snr(attention(random_weights(), 4, x)["output"], model.run(x)["output"]) > 25


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (normal(2, 7, 64), "length 7; this model takes 10"),
        (normal(2, 11, 64), "length 11; this model takes 10"),
        (normal(2, 10, 63), r"\[2, 10, 63\]; expected \[batch, seq, 64\]"),
        (np.where(X > 2, np.nan, X), "'x' holds NaN"),
        (np.where(X > 2, np.inf, X), "'x' holds NaN, infinity"),
        (X.astype(complex), "has type complex"),
        ({"y": X}, r"got inputs \['y'\]"),
        ({"x": X, "mask": np.ones((2, 10))}, "the model takes"),
    ],
)
def test_bad_inputs(model, given, message):
    with pytest.raises(AttnError, match=message):
        model.run(given)


def test_eight_threads(model):
    feeds = [normal(2, 10, 64, seed=seed) for seed in range(8)]
    expected = [model.run(feed)["output"] for feed in feeds]

    def always_right(feed, answer):
        return all(np.array_equal(model.run(feed)["output"], answer) for _ in range(300))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(always_right, feeds, expected))


def test_the_checker_needs_nothing_of_ours(bundle):
    script = """
import runpy, sys
try:
    runpy.run_path(sys.argv.pop(), run_name="__main__")
finally:
    print(sys.modules["attn_runtime"].__file__, {"tensorflow", "attn_export"} & set(sys.modules))
"""
    process = run(sys.executable, "-c", script, bundle / "check.pyz")
    assert process.returncode == 0
    assert process.stdout.startswith("PASS")
    assert process.stdout.endswith("check.pyz/attn_runtime/__init__.py set()\n")
    assert process.stderr == ""


def test_run_reads_and_writes_files(bundle, model, tmp_path):
    np.save(tmp_path / "one.npy", X[0])
    np.savez(tmp_path / "all.npz", x=X)
    assert runtime_cli("run", bundle, "-i", tmp_path / "one.npy", "-o", tmp_path / "out.npy").returncode == 0
    assert runtime_cli("run", bundle, "-i", tmp_path / "all.npz", "-o", tmp_path / "out.npz").returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), model.run(X)["output"][0])
    np.testing.assert_array_equal(
        np.load(tmp_path / "out.npz")["attention_weights"], model.run(X)["attention_weights"]
    )
    assert_refused(runtime_cli("run", bundle, "--text", "hello"), "task is features")
    assert_refused(runtime_cli("run", bundle, "-i", tmp_path / "gone.npy"), "gone.npy")


def test_bench_reports_its_conditions(bundle):
    result = json.loads(runtime_cli("bench", bundle, "--json", "--seconds", 0.05, "--threads", 1).stdout)
    (latency,) = result["latencies"]
    assert 0 < latency["p50_ms"] <= latency["p90_ms"] <= latency["p99_ms"]
    assert (result["threads"], result["core"], result["emulated"]) == (1, system.describe().core, False)


def test_a_model_too_large_for_the_device_is_refused(bundle, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 1000)
    with pytest.raises(AttnError, match="MiB are free"):
        attn_runtime.load(bundle)


def test_an_interpreter_that_would_be_wrong_is_refused(export):
    result = export(d_model=64, precision="int4")
    assert "runs only on ai-edge-litert" in result.notes[0]
    with pytest.raises(AttnError, match="would not load, on tflite-runtime"):
        attn_runtime.load(result.bundle, runtime="tflite-runtime")


@pytest.mark.slow
def test_tune_picks_the_fastest_that_passes_on_this_device_only(export, format, monkeypatch):
    bundle = export(d_model=64, format=format, precision="int8", variants=True).bundle
    before, timer, check = contents(bundle), tuner.time_model, tuner.check_model
    assert attn_runtime.load(bundle).variant.name == "int8"

    def rigged(model, seconds):
        ms = {"int8-half": 1, "float32": 2, "int8": 3}[model.variant.name] * model.threads
        return [type(one)(**vars(one) | {"p50_ms": ms}) for one in timer(model, seconds)]

    def half_fails(model):
        return type(result := check(model))(**vars(result) | {"passed": model.variant.name != "int8-half"})

    monkeypatch.setattr(tuner, "time_model", rigged)
    monkeypatch.setattr(tuner, "check_model", half_fails)
    attn_runtime.tune(bundle, seconds=0.01)
    tuned = attn_runtime.load(bundle)
    assert (tuned.variant.name, tuned.threads) == ("float32", 1)
    assert contents(bundle) == before
    monkeypatch.setattr(system, "describe", lambda: "another board")
    assert attn_runtime.load(bundle).variant.name == "int8"


@needs_old_python
def test_int4_says_which_onnxruntime_it_needs(export):
    bundle = export(format="onnx", d_model=64, precision="int4").bundle
    assert_refused(run(OLD_PYTHON, bundle / "check.pyz"), "needs onnxruntime 1.17 or later")


@needs_old_python
def test_the_manuals_bare_snippet_on_tflite_runtime(export, tmp_path):
    model, x = several_axes()
    export(
        keras.Model(model.input, {"output": model.outputs[0]}),
        precision="int8",
        calibration=x,
        out=tmp_path / "bundle",
    )
    snippet = re.search(
        r"from ai_edge_litert.interpreter .*?(?=```)", (ROOT / "docs/python-api.md").read_text(), re.DOTALL
    )[0]
    script = "import numpy; x = numpy.ones((1, 3, 4, 32), 'float32')\n" + snippet.replace(
        "ai_edge_litert", "tflite_runtime"
    )
    process = run(OLD_PYTHON, "-c", script, cwd=tmp_path)
    assert (process.returncode, "XNNPACK" in process.stderr) == (0, True)


def test_a_repeated_call_is_still_checked_and_keeps_earlier_results(model):
    first = model.run(X)["output"]
    kept = first.copy()
    assert not np.array_equal(model.run(-X)["output"], kept) and np.array_equal(first, kept)
    with pytest.raises(AttnError, match="NaN"):
        model.run(X * np.float32(np.nan))


def test_a_file_that_changes_between_its_hash_and_its_loading_is_refused(bundle):
    opened = attn_runtime.load(bundle)
    with pytest.raises(AttnError, match="changed while"), opened.bundle.located(opened.variant.file) as path:
        path.write_bytes(path.read_bytes()[:-1])
    assert snr(attention(random_weights(), 4, X)["output"], opened.run(X)["output"]) > 25


def test_a_loaded_model_outlives_its_folder(bundle, format, tmp_path, monkeypatch):
    monkeypatch.chdir(bundle.parent)
    model = attn_runtime.load(bundle.name)
    expected = model.run(X)["output"]
    monkeypatch.chdir(tmp_path)
    assert check_model(model).passed
    attn_export.export(format=format, d_model=32, out=bundle)
    model.runner._open()  # as after a fork
    np.testing.assert_array_equal(model.run(X)["output"], expected)
    assert check_model(model).passed


def test_a_file_that_is_overwritten_under_a_model_is_not_called_damaged(bundle):
    model = attn_runtime.load(bundle)
    (bundle / "vectors.npz").write_bytes(b"another bundle's")
    with pytest.raises(AttnError, match="overwritten after the bundle was opened"):
        check_model(model)
