"""Streams of models that end in one answer, or have strides."""

import os
import sys

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st
from keras import layers, ops

import attn_export
import attn_runtime
from attn_export.streaming import summaries
from attn_runtime import AttnError
from tests import causal_classifiers
from tests.causal_models import LENGTH, WORDS, build
from tests.conftest import FORMATS, OLD_PYTHON, ROOT, check_on_oldest_runtime, cli, run


def readings(length, seed=0):
    return np.random.default_rng(seed).normal(size=(1, length, 6)).astype(np.float32)


def in_pieces(stream, x, sizes):
    """After each piece: how many readings there were, and each output so far."""
    so_far, fed = {}, 0
    timed = {spec.name for spec in stream.signature.outputs if "new" in spec.shape}
    for part in filter(np.size, np.split(x, np.cumsum(sizes), 1)):
        for name, new in stream.feed(part).items():
            so_far[name] = np.concatenate([so_far[name], new], 1) if name in timed & set(so_far) else new
        fed += part.shape[1]
        assert stream.position == fed
        yield fed, dict(so_far)


def assert_equal(model, got, expected):
    for spec, wanted in zip(model.signature.outputs, keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(got[spec.name], wanted, atol=2e-4, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", causal_classifiers.BUILDERS)
def test_each_kind_of_head_and_stride(deploy, format, name):
    original, random = build(name, causal_classifiers.BUILDERS), np.random.default_rng(0)
    whole = {"source": readings(5)[..., 0]} if name == "beside features" else {}
    model = deploy(original, format=format, stream=True, seq_len=None if whole else LENGTH)
    shape = (1, LENGTH, *original.inputs[-1].shape[2:])
    x = random.integers(1, WORDS, shape) if name == "padded text" else random.normal(size=shape)
    stream = model.stream(whole or None)
    for sizes in ([1] * LENGTH, [5, 1, 13], []):
        for fed, got in in_pieces(stream, x, sizes):
            if fed == LENGTH or (original.inputs[-1].shape[1] is None and fed > 4):
                assert_equal(model, got, original({"x": x[:, :fed], **whole} if whole else x[:, :fed]))
        stream.reset()


@pytest.fixture(scope="module")
def spotter(format, tmp_path_factory):
    """Its hops are 3 readings, and the first answer takes 4."""
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 6), name="x")
    each = layers.Conv1D(8, 4, 3, activation="tanh")(x)
    original = keras.Model(x, {"each": each, "word": layers.Dense(3)(layers.GlobalAveragePooling1D()(each))})
    out = tmp_path_factory.mktemp("spotter") / "bundle"
    check_on_oldest_runtime(attn_export.export(original, format=format, stream=True, seq_len=100, out=out))
    return original, attn_runtime.load(out)


@hypothesis.settings(max_examples=10)
@hypothesis.given(sizes=st.lists(st.integers(1, 30), max_size=12))
def test_any_pieces_give_the_answer_so_far(spotter, sizes):
    (original, model), x = spotter, readings(100)
    for fed, got in in_pieces(model.stream(), x, sizes):
        if fed < 4:
            assert list(got) == ["each"] and got["each"].shape == (1, 0, 8)
        else:
            assert_equal(model, got, original(x[:, :fed]))


def test_a_window_averages_its_last_positions(spotter):
    (original, model), x = spotter, readings(400)
    for fed, got in in_pieces(model.stream(window=31), x, [50, 2, 100, 1, 1, 1]):
        each = np.asarray(original(x[:, :fed])["each"])
        np.testing.assert_allclose(got["each"], each, atol=1e-4)
        np.testing.assert_allclose(got["word"], original.layers[-1](each[:, -10:].mean(1)), atol=1e-4)


def test_what_a_strided_stream_refuses_loses_nothing(spotter):
    (original, model), x = spotter, readings(100)
    stream, given = model.stream(), x[:, :5].copy()
    stream.feed(given)["word"][:] = given[:] = 0  # both are the caller's own
    with pytest.raises(AttnError, match="full at 100"):
        stream.feed(x[:, :96])
    with pytest.raises(AttnError, match="it has a stride"):
        stream.trim(1)
    with pytest.raises(AttnError, match="from 4 to 100"):
        model.stream(window=3)
    np.testing.assert_allclose(stream.feed(x[:, 5:6])["word"], original(x[:, :6])["word"], atol=1e-4)
    last = stream.advance(x[:, 6:])
    assert_equal(model, last, {"each": original(x)["each"][:, -1:], "word": original(x)["word"]})


@pytest.mark.slow
def test_interrupts_inside_hops(spotter, tmp_path):
    (original, model), x = spotter, np.concatenate([readings(100, seed) for seed in range(3)])
    np.savez(tmp_path / "expected.npz", x=x, y=original(x)["each"])
    words = ROOT / "tests/interrupts.py", model.bundle.path, tmp_path / "expected.npz", 0, 400
    for python in filter(os.path.exists, (sys.executable, OLD_PYTHON)):
        process = run(python, *words, env=os.environ | {"PYTHONPATH": str(ROOT / "runtime")})
        assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_a_strided_model_with_positions_starts_again(deploy):
    original, x = build("patches", causal_classifiers.BUILDERS), readings(60)
    stream = deploy(original, stream=True).stream(window=LENGTH)
    for fed, got in in_pieces(stream, x, [24, 1, 11, 12]):
        if fed % 12 == 0:
            np.testing.assert_allclose(list(got.values())[1], original(x[:, fed - 24 : fed])[1], atol=2e-4)


class _SumOverLength(layers.Layer):
    def call(self, x):
        return ops.sum(x, 1) / ops.cast(ops.shape(x)[1], "float32")


def test_the_gate_fails_an_answer_that_is_right_only_at_the_end(export):
    x = keras.Input((12, 6))
    with pytest.raises(attn_export.ParityError, match="midway/") as caught:
        export(keras.Model(x, _SumOverLength(name="y")(layers.Dense(4)(x))), stream=True)
    assert caught.value.result.parity.outputs["stream/y"].snr_db > 100


def test_the_gate_fails_a_wrong_answer(export, monkeypatch):
    monkeypatch.setattr(summaries, "last_position", lambda step, chunk: chunk.part(0, 1))
    x = keras.Input((12, 6))
    with pytest.raises(attn_export.ParityError, match="stream/"):
        export(keras.Model(x, layers.Dense(4)(x)[:, -1]), stream=True)


@pytest.mark.slow
def test_the_commands(spotter, tmp_path):
    original, model = spotter
    checked = attn_export.check_data(
        model.bundle.path, readings(100).repeat(2, 0) * [[[1]], [[2]]], source=original
    )
    assert checked.passed and "midway/word" in checked.parity.outputs
    assert "one step after" in cli("bench", model.bundle.path, "--seconds", "0.1").stdout


def _attention(y, size):
    return layers.MultiHeadAttention(2, 4)(y, y, use_causal_mask=True)


_LAYERS = {
    "causal": lambda y, size: layers.Conv1D(8, size, padding="causal", dilation_rate=2)(y),
    "strided": lambda y, size: layers.Conv1D(8, size, 2, "causal", activation="tanh")(y),
    "valid": lambda y, size: layers.SeparableConv1D(8, size)(y),
    "patches": lambda y, size: layers.Conv1D(8, size, size)(y),
    "pooling": lambda y, size: layers.MaxPooling1D(size, 2)(layers.ZeroPadding1D((1, 0))(y)),
    "shift": lambda y, size: y + layers.ZeroPadding1D((1, 0))(y[:, :-1]),
    "attention": _attention,
    "recurrent": lambda y, size: layers.GRU(8, return_sequences=True)(y),
    "sum": lambda y, size: ops.cumsum(y, 1) / 4,
}
_LOOKING_AHEAD = {
    "same": lambda y, size: layers.Conv1D(8, size, padding="same", name="guilty")(y),
    "open": lambda y, size: layers.MultiHeadAttention(2, 4, name="guilty")(y, y),
}
_HEADS = {
    "each": lambda y: y,
    "last": lambda y: y[:, -1],
    "mean": lambda y: ops.mean(y, 1),
    "peak": lambda y: ops.max(y, 1),
    "state": lambda y: layers.LSTM(4)(y),
}


@pytest.mark.slow
@hypothesis.settings(max_examples=int(os.environ.get("EXAMPLES", "12")), phases=[hypothesis.Phase.generate])
@hypothesis.given(seed=st.integers(0, 1 << 20))
def test_a_random_model_streams_rightly_or_is_refused_truly(tmp_path_factory, seed):
    random = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    chosen, length = list(random.choice(list(_LAYERS), random.integers(1, 4))), int(random.integers(82, 100))
    if is_guilty := random.random() < 0.2:
        chosen.insert(random.integers(len(chosen) + 1), random.choice(list(_LOOKING_AHEAD)))
    x = y = keras.Input((None, 6), name="x")
    for name in chosen:
        y = (_LAYERS | _LOOKING_AHEAD)[name](y, int(random.integers(2, 4)))
    heads = random.choice(list(_HEADS), random.integers(1, 3), replace=False)
    hypothesis.note(f"{chosen} {heads} {length}")
    original = keras.Model(x, {str(name): layers.Dense(3)(_HEADS[name](y)) for name in heads})
    options = {
        "format": str(random.choice(FORMATS)),
        "seq_len": length,
        "out": tmp_path_factory.mktemp("random") / "b",
    }
    if is_guilty:
        with pytest.raises(AttnError, match="'guilty' looks ahead"):
            attn_export.export(original, stream=True, **options)
        return
    check_on_oldest_runtime(attn_export.export(original, stream=True, **options))
    model, x = attn_runtime.load(options["out"]), readings(length, seed)
    for fed, got in in_pieces(model.stream(), x, random.integers(1, 25, 8)):
        if fed >= 27:  # three strides of 3 need that many
            assert_equal(model, got, original(x[:, :fed]))
