"""Inputs unlike the data, or unlike what a probe would guess, get the right answer or an error."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import attn_export
import attn_runtime
from attn_export.bundle import verification
from attn_export.bundle.result import result_text
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests import user_code
from tests.reference import attention, normal, random_weights, snr


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def built(shape, body):
    x = keras.Input(shape, name="x")
    return keras.Model(x, body(x))


def attend(h):
    return layers.MultiHeadAttention(4, 16)(h, h)


def worst_sample(model, deployed, x):
    return min(map(snr, model.predict(x, verbose=0), next(iter(deployed.run(x).values())), strict=True))


@pytest.mark.slow
def test_quiet_inputs(deploy, format):
    model, data = built((16, 64), attend), 3 * normal(64, seed=2) + normal(116, 16, 64)
    calibrated, plain = (
        deploy(model, format=format, precision="int8", calibration=one) for one in (data[16:], None)
    )
    assert worst_sample(model, calibrated, data[:16] / 100) > worst_sample(model, plain, data[:16] / 100) - 3


def test_some_quiet_samples(deploy, format):
    model, x = built((16, 64), attend), np.random.default_rng(0).random((200, 16, 64), "float32")
    x[::10] *= 0.003
    assert worst_sample(model, deploy(model, format=format, precision="int8", calibration=x), x) > 35


@pytest.mark.parametrize("calibrated", [False, True])
def test_raw_units(export, format, calibrated):
    first = layers.Dense(128, name="first")
    model, x = built((16, 64), first), normal(56, 16, 64)
    first.bias.assign(-1013 * first.kernel[0])
    x[..., 0] += 1013
    result = export(model, format=format, precision="int8", calibration=x[16:] if calibrated else None)
    assert result.models[0].sites == {"first": "int8" if calibrated else "float32"}
    assert calibrated or "first: it reads the model's input" in result_text(result)
    assert worst_sample(model, attn_runtime.load(result.bundle), x[:16]) > 33


def test_padding_is_tried_at_realistic_levels(export, format):
    def body(x):
        h = layers.LayerNormalization()(layers.Dense(64, "relu")(layers.Rescaling(1 / 2000, -16)(x)))
        return layers.Dense(4)(layers.GlobalAveragePooling1D()(h + attend(h)))

    x = 32000 + 2000 * normal(24, 16, 6)
    model = built((None, 6), body)
    assert not open_source(model, Options(seq_len=16), None).signature.pads
    with pytest.raises(AttnError, match="length 12; this model takes 16"):
        attn_runtime.load(export(model, format=format, calibration=x).bundle).run(x[:, :12])


def test_wrongly_trusted_padding_fails_the_export_and_the_check(export, monkeypatch):
    model = built((None, 64), lambda x: layers.GlobalAveragePooling1D()(attend(x)))
    monkeypatch.setattr("attn_export.sources.keras.padding._is_exact", lambda *given: True)
    with pytest.raises(attn_export.ParityError):
        export(model, calibration=normal(20, 16, 64))
    monkeypatch.setattr("attn_export.bundle.draft.for_every_graph", lambda samples, signature: samples)
    bundle = export(model, calibration=normal(20, 16, 64)).bundle
    assert not attn_export.check_data(bundle, normal(4, 9, 64), source=model).passed


def test_fp16_arithmetic_is_used_only_within_its_proved_range(export, monkeypatch):
    monkeypatch.setattr(verification, "_failure_on_pi5", lambda draft, one: None)
    weights, x = random_weights(gain=1), normal(24, 10, 64)
    options = {"precision": "int8", "target": "pi5", "calibration": x}
    alone = attn_runtime.load(export(weights, **options).bundle)
    assert snr(attention(weights, 4, 2 * x)["output"], alone.run(2 * x)["output"]) > 25
    for scale in (1e5, 1e-4):
        with pytest.raises(AttnError, match="computes in fp16"):
            alone.run(scale * x)
    both = export(weights, variants=True, **options)
    assert [(one.name, one.min_snr) for one in both.models] == [
        ("int8-half", 25),
        ("int8", 25),
        ("float32", 80),
    ]
    portable = attn_runtime.load(both.bundle, variant="int8").run(1e5 * x)["output"]
    np.testing.assert_array_equal(attn_runtime.load(both.bundle).run(1e5 * x)["output"], portable)
    model = attn_runtime.load(both.bundle)
    monkeypatch.setattr(
        model.runner._portable, "run", lambda feed: {name: 0 * one for name, one in alone.run(x[:1]).items()}
    )
    assert model.run(np.stack([x[0], 1e5 * x[1]]))["output"].any((1, 2)).tolist() == [True, False]


def test_a_file_with_nothing_quantized_is_not_called_int8(export, format):
    result = export(built((6, 8), layers.Dense(8, name="small")), format=format, precision="int8")
    assert (result.models[0].name, result.models[0].min_snr) == ("float32", 80)
    assert (
        "Nothing in this model could be made int8, so the file is float32; small: it has" in result.notes[0]
    )


def test_the_summary_counts_what_is_left_in_float(export, format):
    class Mixer(layers.Layer):
        def build(self, shape):
            self.matrix = self.add_weight((64, 384))

        def call(self, x):
            return x @ self.matrix

    stack = [layers.Dense(128, name="up"), layers.Dense(64, name="down"), Mixer(name="mine")]
    model = keras.Sequential([keras.Input((6, 64)), *stack])
    result = export(model, format=format, precision="int8", calibration=normal(20, 6, 64))
    coverage, size = result.models[0].coverage, result.models[0].bytes
    assert (coverage.bytes, coverage.multiply_adds) == pytest.approx((2 * 64 * 128 / size, 0.4))
    assert (coverage.leftovers[0].layers, coverage.leftovers[0].bytes) == (("mine",), 4 * 64 * 384 / size)
    summary = result_text(result)
    assert "60% of the multiply-adds, in mine: a matrix product outside a Dense layer" in summary
    assert f", {size / 1000:.0f} kB: " in summary
    shares = np.array(re.findall(r"(\d+)% of the bytes, (\d+)% of", summary), int)
    assert shares.sum(0).tolist() == [100, 100]


def test_a_model_with_no_use_for_statistics_asks_for_no_more_data(export):
    model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(200, 64)])
    assert export(model, precision="int8", calibration=np.arange(120).reshape(20, 6)).notes == ()


def test_a_certain_classifier_still_shows_a_wrong_kernel(export, monkeypatch):
    head = layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((6, 64)), user_code.TransformerBlock(), layers.Flatten(), head])
    head.bias.assign([25, 0, 0])
    x = normal(40, 6, 64)
    x[::2] += 40 * np.asarray(head.kernel[:, 1] - head.kernel[:, 0]).reshape(6, 64)
    bundle, run = export(model, calibration=x).bundle, attn_runtime.Model.run
    assert attn_runtime.check(bundle).passed
    monkeypatch.setattr(
        attn_runtime.Model, "run", lambda self, feed: run(self, next(iter(feed.values()))[::-1])
    )
    assert not attn_runtime.check(bundle).passed
