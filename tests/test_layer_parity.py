"""One unmasked layer, against the float64 reference."""

from functools import partial

import numpy as np
import pytest

import attn_runtime
from attn_export import SelfAttention
from attn_export.formats.reader import read_model
from tests.conftest import ROOT
from tests.reference import attention, normal, random_weights, snr, stock_dynamic_int8, structured

USER_BUNDLES = sorted(path.parent for path in (ROOT / "models").glob("*/manifest.json"))


@pytest.mark.parametrize("folder", USER_BUNDLES, ids=lambda path: path.name)
def test_every_bundle_in_models_passes(folder):
    assert attn_runtime.check(folder).parity.failures == ()


def test_the_keras_layer_matches_the_reference():
    weights, x, layer = random_weights(48, features=20), normal(2, 7, 20), SelfAttention(3, 48)
    layer.build(x.shape)
    layer.set_weights(list(weights.values()))
    for actual, expected in zip(layer(x), attention(weights, 3, x).values(), strict=True):
        assert snr(expected, np.asarray(actual)) > 110


def test_the_standard_example(export, format):
    result = export(format=format, precision="int8")
    (model,) = result.models
    assert "untrained" in result.source
    assert (result.samples_origin, model.min_snr) == ("synthetic", 25)
    assert model.sites == {"attention/qkv": "int8", "attention/out": "int8"}
    assert model.bytes < 1.2e6
    outputs = attn_runtime.load(result.bundle).run({"x": np.random.default_rng(0).random((2, 10, 512))})
    assert {name: array.shape for name, array in outputs.items()} == {
        "output": (2, 10, 512),
        "attention_weights": (2, 8, 10, 10),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "least"), [("float32", 105), ("fp16", 58), ("int8", 31), ("int4", 12)])
def test_outputs_of_equal_size_keep_their_names(export, format, precision, least):
    weights, x = random_weights(gain=1), normal(1, 16, 64)
    result = export(weights, format=format, precision=precision, batch=1, seq_len=16)
    assert set(result.models[0].sites.values()) == {precision.replace("fp16", "float16")}
    actual = attn_runtime.load(result.bundle).run(x)
    for name, expected in attention(weights, 4, x).items():
        assert snr(expected, actual[name]) > least


@pytest.mark.parametrize("length", [128, 600, 2048])
@pytest.mark.slow
def test_near_uniform_attention(deploy, format, length):
    weights, x = random_weights(32), normal(1, length, 32)
    weights["wq/kernel"] *= 0.02
    actual = deploy(weights, heads=2, format=format, precision="int8", batch=1, seq_len=length).run(x)
    np.testing.assert_allclose(actual["attention_weights"].sum(-1), 1, atol=1e-4)
    assert snr(attention(weights, 2, x)["output"], actual["output"]) > 33


@pytest.mark.slow
def test_long_inputs_without_attention_weights(deploy, format):
    weights, x = random_weights(32), normal(1, 1100, 32)
    model = deploy(weights, format=format, batch=1, seq_len=1100, attention_weights=False)
    actual = model.run(x)
    assert list(actual) == ["output"]
    # The operators' order frees each piece of the scores.
    assert model.variant.memory_bytes < 4 * 4 * 1100**2 / 4
    assert snr(attention(weights, 4, x)["output"], actual["output"]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_two_loud_channels(export, format, calibrated):
    weights, data = random_weights(256, gain=0.15), normal(48, 10, 256)
    data[..., [3, 100]] *= 50
    result = export(weights, format=format, precision="int8", calibration=data[8:] if calibrated else None)
    assert result.models[0].float_sites == ()
    assert (
        snr(
            attention(weights, 4, data[:8])["output"],
            attn_runtime.load(result.bundle).run(data[:8])["output"],
        )
        > 25
    )


def test_inputs_unlike_the_calibration_data(deploy, format):
    weights = random_weights(gain=0.7)
    model = deploy(weights, format=format, precision="int8", calibration=structured(64))
    x, stock_int8 = (
        structured(16, seed=2),
        partial(stock_dynamic_int8, axis=-1 if format == "tflite" else None),
    )
    for shifted in (10 * x, x + 2, x + normal(64)):
        expected = attention(weights, 4, shifted)["output"]
        stock = snr(expected, attention(weights, 4, shifted, project=stock_int8)["output"])
        assert snr(expected, model.run(shifted)["output"]) > stock - 2


@pytest.mark.slow
def test_calibration_beats_stock_and_little_data_does_no_harm(deploy, format):
    weights, x = random_weights(gain=1), structured(32, seed=2)
    expected = attention(weights, 4, x)["output"]

    def accuracy(samples):
        data = structured(samples) if samples else None
        return snr(
            expected,
            deploy(weights, format=format, precision="int8", seq_len=16, calibration=data).run(x)["output"],
        )

    none = accuracy(0)
    assert accuracy(1) >= none
    assert accuracy(3) >= none
    assert accuracy(5) >= none
    assert (
        accuracy(64)
        > max(none, snr(expected, attention(weights, 4, x, project=stock_dynamic_int8)["output"])) + 3
    )


def test_data_that_shaped_nothing_is_not_called_calibration(export):
    assert export(random_weights(), calibration=structured(20)).calibration_samples == 0
    assert export(random_weights(), precision="int8", calibration=structured(3)).calibration_samples == 0


def test_a_loud_row_leaves_the_others_as_they_were(shared_bundle):
    model, x = attn_runtime.load(shared_bundle), normal(2, 10, 64)
    loud = x * [[[1]], [[100]]]
    np.testing.assert_array_equal(model.run(loud)["output"][0], model.run(x)["output"][0])


@pytest.mark.slow
def test_several_lengths_share_one_copy_of_the_weights(export, format):
    weights = random_weights(256)
    one, three = (
        export(weights, format=format, precision="int8", seq_len=lengths) for lengths in (8, [4, 8, 12])
    )
    assert three.models[0].bytes < 1.2 * one.models[0].bytes
    model = attn_runtime.load(three.bundle)
    for length in (4, 8, 12):
        x = normal(2, length, 256)
        assert snr(attention(weights, 4, x)["output"], model.run(x)["output"]) > 25


def test_pruned_heads_and_empty_columns(deploy, format):
    weights, x = random_weights(gain=1), normal(2, 10, 64)
    for part in ("wq", "wv", "dense"):
        weights[f"{part}/kernel"][:, :16] = 0
    model = deploy(weights, format=format, precision="int8", calibration=normal(16, 10, 64, seed=3))
    assert snr(attention(weights, 4, x)["output"], model.run(x)["output"]) > 30


def test_the_bare_tflite_file(export):
    from ai_edge_litert.interpreter import Interpreter

    weights, x, mask = random_weights(), normal(2, 10, 64), np.ones((2, 10), np.int32)
    file = export(weights, precision="int8", padding_mask=True).bundle / "model.tflite"
    outputs = Interpreter(str(file)).get_signature_runner("serving_default")(x=x, mask=mask)
    assert snr(attention(weights, 4, x)["output"], outputs["output"]) > 25
    assert not any(kind.startswith("custom") for kind in read_model(file.read_bytes(), "").kinds())


@pytest.mark.parametrize("target", [None, "pi5"])
def test_the_bare_onnx_file_cannot_saturate(export, target):
    import onnx
    import onnxruntime

    # Equal sizes everywhere put weights near their limits. On AVX2 without VNNI, saturation would show.
    weights = {name: np.sign(array) / 8 for name, array in random_weights().items()}
    x, file = (
        np.sign(normal(2, 10, 64)),
        export(weights, format="onnx", precision="int8", target=target).bundle / "model.onnx",
    )
    model = onnx.load(file)
    onnx.checker.check_model(model)
    assert (model.ir_version, model.opset_import[0].version) == (8, 17)
    kernels = [onnx.numpy_helper.to_array(one) for one in model.graph.initializer if ":weights" in one.name]
    assert {kernel.dtype.name for kernel in kernels} == {"uint8" if target else "int8"}
    assert target or max(np.abs(kernel[::2].astype(int) + kernel[1::2]).max() for kernel in kernels) <= 128
    (output,) = onnxruntime.InferenceSession(file).run(["output"], {"x": x})
    assert snr(attention(weights, 4, x)["output"], output) > 30
