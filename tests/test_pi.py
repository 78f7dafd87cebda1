"""Every kind of file on emulated ARM, with the real wheels."""

import json
import re
import sys
from functools import partial

import keras
import numpy as np
import pytest

import attn_export
from attn_export.boards.guest import check_emulated, guest_python
from tests import causal_classifiers, causal_models, int8_models, integer_models, stock_files, user_code
from tests.checkpoints import checkpoint, sentences
from tests.conftest import ROOT, cli, run
from tests.decoders import decoder
from tests.reference import normal, random_weights

pytestmark = pytest.mark.pi

RUNTIMES = {"tflite": ["ai-edge-litert", "tflite-runtime"], "onnx": ["onnxruntime"]}
BOTH_MASKS = {"padding_mask": True, "causal": True}
DATA = {"calibration": normal(24, 10, 64)}


def int8_kind(name, path):
    model, x = int8_models.MODELS[name]()
    return model, {"precision": "int8", "calibration": x}


def integer_kind(name, path):
    model, x = integer_models.MODELS[name]()
    return model, {"precision": "integer-only", "calibration": x}


KINDS = {
    "float32": lambda path: (random_weights(), BOTH_MASKS),
    "fp16": lambda path: (random_weights(), BOTH_MASKS | {"precision": "fp16"}),
    "int4": lambda path: (random_weights(gain=1), BOTH_MASKS | {"precision": "int4"}),
    "integer-only": lambda path: (random_weights(gain=1), DATA | {"precision": "integer-only"}),
    "masked integer-only": lambda path: (
        random_weights(gain=1),
        BOTH_MASKS | DATA | {"precision": "integer-only"},
    ),
    "integer-only ViT": partial(integer_kind, "vit"),
    "odd sizes, masks, lengths": lambda path: (
        random_weights(21, 13),
        BOTH_MASKS | {"heads": 3, "precision": "int8", "seq_len": [3, 9]},
    ),
    "long": lambda path: (
        random_weights(32),
        {"precision": "int8", "seq_len": 600, "batch": 1, "padding_mask": True, "attention_weights": False},
    ),
    "for a board": lambda path: (random_weights(), DATA | {"precision": "int8", "target": "pi5"}),
    "float sites": lambda path: (random_weights(gain=2.5), {"precision": "int8", "min_snr": 34}),
    "tutorial classifier": lambda path: (user_code.tutorial_classifier(), {"precision": "int8"}),
    "implicit masks": lambda path: (user_code.masked_classifier(), {"precision": "int8", "seq_len": [8, 16]}),
    "image model": lambda path: (user_code.image_model(), {"precision": "int8"}),
    **{name: partial(int8_kind, name) for name in int8_models.MODELS},
    "text encoder": lambda path: (
        checkpoint(path, "bert-mean"),
        {"precision": "int8", "calibration": sentences(30)},
    ),
    "fp16 text classifier": lambda path: (checkpoint(path, "roberta"), {"precision": "fp16", "seq_len": 16}),
    **{
        f"stream, {name}": lambda path, name=name: (
            causal_models.build(name),
            {"precision": "int8", "stream": True, "seq_len": None if name == "translator" else 24},
        )
        for name in ("convolutions", "rotary", "translator")
    },
    "stream, strides and an answer": lambda path: (
        causal_models.build("patches", causal_classifiers.BUILDERS),
        {"precision": "int8", "stream": True},
    ),
    "local attention": lambda path: (checkpoint(path, "modernbert-mean"), {"precision": "int8"}),
    "sliding cache": lambda path: (
        decoder(path, "gemma3", max_position_embeddings=160),
        {"precision": "int8"},
    ),
    "int4, in groups and tied": lambda path: (decoder(path, "gemma3"), {"precision": "int4", "min_snr": 6}),
    "images": lambda path: (checkpoint(path, "vit"), {"precision": "int8"}),
    "audio": lambda path: (checkpoint(path, "whisper"), {"precision": "int8"}),
}


def assert_passes(results, runtimes):
    assert {result.runtime: result.parity.failures for result in results} == dict.fromkeys(runtimes, ())


@pytest.fixture(scope="module")
def default(format, tmp_path_factory):
    """Its biases are all zero, which makes the stock converter's file segfault on ARM."""
    return attn_export.export(
        format=format, precision="int8", out=tmp_path_factory.mktemp("pi") / "bundle"
    ).bundle


@pytest.mark.parametrize(("board", "core"), [("pi3", "A53"), ("pi4", "A72"), ("pi5", "A76")])
def test_the_default_bundle_on_each_core(default, format, board, core):
    process = cli("check", default, "--emulate", board, "--json")
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads(process.stdout)["emulated"]
    assert [result["runtime"] for result in results] == RUNTIMES[format]
    assert all(f"emulated Cortex-{core}" in result["core"] for result in results)


def test_trixie_and_32_bit_bookworm(default, format):
    assert_passes(check_emulated(default, "pi5", "trixie", None, None), RUNTIMES[format][:1])
    if format == "tflite":
        assert_passes(check_emulated(default, "pi3", "bookworm-32", None, None), ["tflite-runtime"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_file(export, tmp_path, format, kind):
    keras.utils.set_random_seed(0)
    source, options = KINDS[kind](tmp_path)
    bundle = export(source, format=format, **options).bundle
    board = ("pi4", "pi5")[list(KINDS).index(kind) % 2]  # without and with dot products
    assert_passes(
        check_emulated(bundle, board, "bookworm", None, None),
        RUNTIMES[format][: 1 if kind.startswith(("int4", "integer-only ViT")) else None],
    )
    if format == "tflite" and kind in ("text encoder", "masked integer-only", "convolutions"):
        assert_passes(check_emulated(bundle, "pi3", "bookworm-32", None, None), ["tflite-runtime"])


def test_a_whole_model_in_int8_alone_on_tflite_runtime(export):
    model, x = integer_models.MODELS["padded_text"]()
    bundle = export(model, precision="integer-only", activations=8, calibration=x, min_snr=15).bundle
    assert_passes(check_emulated(bundle, "pi3", "bookworm-32", None, None), ["tflite-runtime"])


def test_a_trained_classifier(tmp_path):
    printed = run(sys.executable, ROOT / "examples/keras_classifier.py", tmp_path / "tflite").stdout
    assert [float(share) > 85 for share in re.findall(r"([\d.]+)%", printed)] == [True, True]
    assert_passes(check_emulated(tmp_path / "tflite", "pi4", "bookworm", None, None), RUNTIMES["tflite"])
    assert (
        run(sys.executable, ROOT / "examples/keras_classifier.py", tmp_path / "onnx", "onnx").returncode == 0
    )
    assert_passes(check_emulated(tmp_path / "onnx", "pi4", "bookworm", None, None), RUNTIMES["onnx"])


def test_the_pi5_recipe_is_proved_under_emulation(export):
    result = export(random_weights(), precision="int8", target="pi5", **BOTH_MASKS)
    assert (result.models[0].name, result.notes[1:]) == ("int8-half", ())
    (on_pi5,) = check_emulated(result.bundle, "pi5", "bookworm", "ai-edge-litert", None)
    assert on_pi5.drift_snr_db["output"] < 80  # fp16 arithmetic really ran


def test_the_pi5_recipe_gives_way_when_fp16_overflows(export):
    weights = {name: array * ("bias" not in name) for name, array in random_weights(gain=1).items()}
    weights["dense/kernel"] *= 1e6
    result = export(weights, precision="int8", target="pi5")
    assert result.models[0].name == "int8"
    assert "not proved on a Pi 5: output" in result.notes[-1]


@pytest.mark.parametrize(
    ("board", "system", "packages", "status", "phrases"),
    [
        (
            "pi4",
            "bookworm",
            ["tflite-runtime", "numpy<2"],
            0,
            ["Cortex-A72, no int8 dot", "64-bit", "2.14.0: works"],
        ),
        (
            "pi3",
            "bookworm-32",
            ["tflite-runtime"],
            0,
            ["32-bit", "2.14.0: works", "no wheel for 32-bit Python"],
        ),
        (
            "pi5",
            "trixie",
            ["onnxruntime"],
            0,
            ["Cortex-A76, with int8 dot", "no wheel for Python 3.13", ": works"],
        ),
        (
            "pi4",
            "bookworm",
            ["tflite-runtime", "numpy>=2"],
            2,
            ["needs numpy 1.x", "tflite-runtime 'numpy<2'"],
        ),
        ("pi4", "bookworm", [], 2, ["not installed", "pip install ai-edge-litert"]),
    ],
)
def test_doctor(board, system, packages, status, phrases, tmp_path):
    from attn_export.boards.checker import checker_bytes

    (tmp_path / "check.pyz").write_bytes(checker_bytes())
    with guest_python(board, system, packages) as python:
        process = run(python, tmp_path / "check.pyz", "doctor")
    assert process.returncode == status, process.stdout + process.stderr
    assert [phrase for phrase in phrases if phrase not in process.stdout] == []


def test_the_emulator_shows_the_crash_that_inspect_predicts(tmp_path):
    (tmp_path / "stock.tflite").write_bytes(stock_files.static_without_a_bias())
    np.save(tmp_path / "x.npy", normal(4, 64))
    script = "import numpy, tflite_runtime.interpreter as t\n"
    script += "t.Interpreter('stock.tflite').get_signature_runner()(x=numpy.load('x.npy'))"
    with guest_python("pi4", "bookworm", ["tflite-runtime", "numpy<2"]) as python:
        assert run(python, "-c", script, cwd=tmp_path).returncode == -11


def test_a_reshaped_tensor_is_not_overwritten_on_32_bits(export):
    """A step of additive attention reshapes one tensor three ways, and adds to one of them."""
    bundle = export(causal_models.build("additive", causal_classifiers.BUILDERS), stream=True).bundle
    assert [one.passed for one in check_emulated(bundle, "pi3", "bookworm-32", None, None)] == [True]
