"""A stream gives what the original gives on the whole sequence."""

import os
import sys
import threading
from itertools import pairwise

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies
from keras import layers, ops

import attn_export
import attn_runtime
from attn_export.streaming.step import Step
from attn_runtime import AttnError
from tests import causal_models
from tests.causal_models import LENGTH, WORDS, build
from tests.conftest import OLD_PYTHON, ROOT, assert_refused, cli, needs_old_python, run
from tests.decoders import decoder
from tests.interrupts import Interrupter, in_another_thread

LONG = 150  # past the first static cache, and more than one chunk


def inputs_for(model, seed=0):
    random, sizes = np.random.default_rng(seed), {"source": 10}

    def made_up(spec):
        shape = (1, sizes.get(spec.name, LENGTH), *spec.shape[2:])
        if spec.dtype == "float32":
            return random.normal(size=shape).astype(np.float32)
        return (
            np.ones(shape, spec.dtype) if "mask" in spec.name else random.integers(1, WORDS, shape, np.int32)
        )

    return {spec.name: made_up(spec) for spec in model.signature.inputs}


def fed(stream, sequences, edges):
    parts = [stream.feed({name: one[:, a:b] for name, one in sequences.items()}) for a, b in pairwise(edges)]
    return [np.concatenate([part[name] for part in parts], 1) for name in parts[0]]


def predicted(original, given):
    return keras.tree.flatten(original(given if len(given) > 1 else next(iter(given.values()))))


@pytest.mark.slow
@pytest.mark.parametrize("name", causal_models.BUILDERS)
def test_each_way_of_writing_a_causal_model(deploy, format, name):
    original = build(name)
    model = deploy(original, format=format, stream=True, seq_len=None if name == "translator" else LENGTH)
    given = inputs_for(model)
    whole = {key: given[key] for key in given if key == "source"}
    sequences = {key: given[key] for key in given if key != "source"}
    stream = model.stream(whole or None)
    for edges in (range(LENGTH + 1), (0, 5, 6, 19, LENGTH)):
        for got, expected in zip(fed(stream, sequences, edges), predicted(original, given), strict=True):
            np.testing.assert_allclose(got, expected, atol=2e-4)
        stream.reset()


@pytest.fixture(scope="module")
def layer(format, tmp_path_factory):
    """The original, and its model of LONG positions."""
    keras.utils.set_random_seed(0)
    original = attn_export.SelfAttention(4, 32, causal=True)
    original.build((None, None, 32))
    out = tmp_path_factory.mktemp("layer") / "bundle"
    attn_export.export(original, format=format, stream=True, seq_len=LONG, out=out)
    return (lambda x: np.asarray(original(x)[0])), attn_runtime.load(out)


def readings(length, seed=0, width=32):
    return (3 * np.random.default_rng(seed).normal(size=(1, length, width))).astype(np.float32)


def sliding(original, x, window):
    """Each position's output on the last `window` inputs, or on all if that is 0."""
    if not window:
        return original(x)
    later = [original(x[:, end - window : end])[:, -1:] for end in range(window + 1, x.shape[1] + 1)]
    return np.concatenate([original(x[:, :window]), *later], 1)


def restarting(original, x, window):
    half = window // 2
    later = [original(x[:, at - half : at + half])[:, half:] for at in range(window, x.shape[1], half)]
    return np.concatenate([original(x[:, :window]), *later], 1)


@hypothesis.settings(max_examples=15)
@hypothesis.given(cuts=strategies.sets(strategies.integers(1, LONG - 1), max_size=12))
def test_any_division_into_pieces(layer, cuts):
    (original, model), x = layer, readings(LONG)
    np.testing.assert_allclose(
        fed(model.stream(), {"x": x}, [0, *sorted(cuts), LONG])[0], original(x), atol=2e-4
    )


def test_run_still_gives_the_attention_weights(layer):
    outputs = layer[1].run(readings(20))
    assert outputs["attention_weights"].shape == (1, 4, 20, 20)
    np.testing.assert_allclose(outputs["output"], layer[0](readings(20)), atol=2e-4)


def test_streams_are_independent_in_turns_and_in_threads(layer):
    original, model = layer
    xs, streams = [readings(60, seed) for seed in range(3)], [model.stream() for _ in range(3)]
    got = [
        [stream.feed(x[:, : 1 + 15 * n])["output"]]
        for n, (stream, x) in enumerate(zip(streams, xs, strict=True))
    ]

    def go_on(stream, x, own, steps):
        for at in range(stream.position, min(stream.position + steps, 60)):
            own.append(stream.feed(x[:, at : at + 1])["output"])

    for _ in range(10):
        for one in zip(streams, xs, got, strict=True):
            go_on(*one, 1)
    threads = [threading.Thread(target=go_on, args=(*one, 60)) for one in zip(streams, xs, got, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x, own in zip(xs, got, strict=True):
        np.testing.assert_allclose(np.concatenate(own, 1), original(x), atol=2e-4)


def test_a_system_that_cannot_reopen_an_anonymous_file(layer, monkeypatch):
    monkeypatch.setattr("attn_runtime.device.files.path_of", lambda file: "missing")
    model, x = attn_runtime.load(layer[1].bundle.path), readings(5)
    for outputs in (model.stream().feed(x), model.run(x)):
        np.testing.assert_allclose(outputs["output"], layer[0](x), atol=2e-4)


def test_a_stream_goes_on_in_a_forked_child(layer):
    script = (
        "import os, sys, numpy as np, attn_runtime\n"
        "stream, x = attn_runtime.load(sys.argv[1]).stream(), np.random.rand(1, 9, 32)\n"
        "expected = stream.feed(x)['output'][:, 8:]; stream.reset()\n"
        "stream.feed(x[:, :7]); stream.feed(x[:, 7:8])\n"
        "if not os.fork(): os._exit(int(np.abs(stream.feed(x[:, 8:])['output'] - expected).max() > 1e-4))\n"
        "sys.exit(os.wait()[1] != 0)"
    )
    assert run(sys.executable, "-c", script, layer[1].bundle.path).returncode == 0


def test_a_full_cache_and_bad_input_are_errors_that_lose_nothing(layer):
    (original, model), x = layer, readings(LONG)
    stream = model.stream()
    stream.feed(x[:, :-2])
    for bad, phrase in [
        (x[:, :3], f"full at {LONG}.*window="),
        (x[0, :1], "has shape"),
        (x[:, :0], "empty"),
        (x[:, :1] * np.nan, "NaN"),
        (np.repeat(x[:, :1], 2, 0), "one sequence"),
    ]:
        with pytest.raises(AttnError, match=phrase):
            stream.feed(bad)
    np.testing.assert_allclose(stream.feed(x[:, -2:])["output"], original(x)[:, -2:], atol=2e-4)
    for window in (1, LONG + 1, 2.5):
        with pytest.raises(AttnError, match="window is"):
            model.stream(window=window)
    with pytest.raises(AttnError, match="Give them to `feed`"):
        model.stream(x)


def test_a_trimmed_stream_is_one_that_never_took_those_positions(layer):
    model, x, other = layer[1], readings(LONG), readings(LONG, seed=1)
    stream, bystander = model.stream(), model.stream()
    for kept, wrong in [(0, 3), (5, 1), (9, LONG - 9), (140, 4)]:
        if stream.position < kept:
            stream.feed(x[:, stream.position : kept])
        stream.feed(1e15 * other[:, :wrong])
        stream.trim(wrong - 1)
        bystander.feed(other[:, :1])  # in TFLite it takes over the graph, between the two
        stream.trim(1)
        assert stream.position == kept
        expected = model.stream().feed(x[:, : kept + 2])["output"][:, kept:]
        np.testing.assert_allclose(stream.feed(x[:, kept : kept + 2])["output"], expected, atol=2e-4)


def test_a_trim_that_cannot_be_right_is_refused(layer):
    (original, model), x = layer, readings(9)
    stream = model.stream(window=7)
    stream.feed(x[:, :7])
    for bad in (-1, 8, 1.0, True, None):
        with pytest.raises(AttnError, match="whole number from 0 to 7"):
            stream.trim(bad)
    stream.trim(2)
    stream.feed(x[:, 5:8])
    with pytest.raises(AttnError, match="window of 7 has dropped"):
        stream.trim(1)
    stream.trim(0)
    np.testing.assert_allclose(stream.feed(x[:, 8:])["output"], original(x[:, 2:])[:, -1:], atol=2e-4)


@pytest.mark.parametrize("window", [7, LONG])
def test_a_sliding_layer_sees_exactly_its_window(layer, window):
    (original, model), x = layer, readings(2 * LONG + 9)
    (got,) = fed(model.stream(window=window), {"x": x}, [0, 3, 4, 200, x.shape[1]])
    for at in (0, 5, window - 1, window, window + 1, 2 * window, x.shape[1] - 1):
        np.testing.assert_allclose(
            got[:, at], original(x[:, max(at + 1 - window, 0) : at + 1])[:, -1], atol=2e-4
        )


@pytest.mark.slow
def test_a_model_with_positions_starts_again_from_half_its_window(deploy):
    original = build("learned positions")
    model = deploy(original, stream=True, seq_len=LENGTH)
    ids = np.random.default_rng(0).integers(0, WORDS, (1, 50), np.int32)
    (got,) = fed(model.stream(window=10), {"x": ids}, [0, 1, 14, 15, 16, 50])
    for at in (9, 10, 14, 15, 33, 49):
        start = max(at // 5 - 1, 0) * 5
        np.testing.assert_allclose(got[:, at], original(ids[:, start : at + 1])[:, -1], atol=1e-5)
    stream = model.stream(window=10)
    stream.feed(np.concatenate([ids[:, :15], ids[:, :3]], 1))
    with pytest.raises(AttnError, match="started again 3 positions ago"):
        stream.trim(4)
    stream.trim(3)
    np.testing.assert_allclose(fed(stream, {"x": ids}, [15, 50])[0], got[:, 15:], atol=1e-5)


@pytest.mark.slow
def test_a_running_sum_is_windowed_by_starting_again(deploy):
    original, x = build("linear attention"), readings(50, width=6)
    stream = deploy(original, stream=True, seq_len=LENGTH).stream(window=10)
    (got,) = fed(stream, {"x": x}, [0, 1, 14, 50])
    np.testing.assert_allclose(got, restarting(original, x, 10), atol=2e-4)
    assert np.abs(got - original(x)).max() > 0.1
    with pytest.raises(AttnError, match="running sums cannot go back"):
        stream.trim(1)


@pytest.mark.slow
def test_a_running_sum_beside_recurrent_state_is_refused_a_window(deploy):
    with pytest.raises(AttnError, match="cannot have a window"):
        deploy(build("recurrent"), stream=True).stream(window=10)


def assert_survives_interrupts(model, folder, window, **arrays):
    np.savez(folder / "expected.npz", **arrays)
    words = ROOT / "tests/interrupts.py", model.bundle.path, folder / "expected.npz", window, 600
    for python in filter(os.path.exists, (sys.executable, OLD_PYTHON)):
        process = run(python, *words, env=os.environ | {"PYTHONPATH": str(ROOT / "runtime")})
        assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("window", [0, 7])
def test_interrupts_in_attention(layer, tmp_path, window):
    (original, model), x = layer, np.concatenate([readings(LONG, seed) for seed in range(3)])
    assert_survives_interrupts(model, tmp_path, window, x=x, y=sliding(original, x, window))


@pytest.mark.slow
def test_interrupts_in_convolution_and_recurrence(deploy, format, tmp_path):
    original, x = build("every kind of state"), readings(3 * LENGTH, width=6).reshape(3, LENGTH, 6)
    model = deploy(original, format=format, stream=True, seq_len=LENGTH)
    below = keras.Model(original.input, original.get_layer("below").output)(x).numpy()
    for window in (0, 7):
        y = sliding(lambda y: original.get_layer("top")(y, y, use_causal_mask=True), below, window)
        assert_survives_interrupts(model, tmp_path, window, x=x, y=y)


@pytest.mark.slow
def test_interrupts_with_a_start_and_with_starting_again(deploy, format, tmp_path):
    original, ids = build("translator"), np.random.default_rng(0).integers(1, WORDS, (4, LENGTH), np.int32)
    model, source, x = deploy(original, format=format, stream=True), ids[:1, :10], ids[1:]

    def answers(target):
        padded = np.pad(target, [(0, 0), (0, LENGTH - target.shape[1])])
        return original({"source": source.repeat(3, 0), "target": padded})[:, : target.shape[1]]

    assert_survives_interrupts(model, tmp_path, 0, x=x, y=answers(x), source=source)
    assert_survives_interrupts(model, tmp_path, 8, x=x, y=restarting(answers, x, 8), source=source)


@pytest.mark.slow
def test_interrupts_in_generate(deploy, format, tmp_path):
    model, interrupter = deploy(decoder(tmp_path, "llama"), format=format, seq_len=32), Interrupter(0)

    def text():
        return "".join(model.generate("the cat", max_tokens=6))

    expected = text()
    for _ in range(100):
        other = model.generate("the cat", max_tokens=6)
        begun = next(other)
        interrupter.completes("generate", text)
        assert begun + "".join(other) == expected == in_another_thread(text)
    assert len(interrupter.kept) > 20


def test_a_bare_onnx_file_lists_its_inputs_quietly(layer, format):
    if format != "onnx":
        pytest.skip("only ONNX joins entry points in one graph")
    script = (
        "import sys, numpy as np, onnxruntime\n"
        "session = onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])\n"
        f"session.run(['output'], {{'x': np.ones(({layer[1].signature.batch}, {LONG}, 32), np.float32)}})\n"
        "print({one.name: len(one.shape) for one in session.get_inputs()})"
    )
    bundle = layer[1].bundle
    ranks = {spec.name: len(spec.shape) for entry in bundle.manifest.entries for spec in entry.inputs}
    for python in filter(os.path.exists, (sys.executable, OLD_PYTHON)):
        process = run(python, "-c", script, bundle.path / "model.onnx")
        assert (process.stderr, process.stdout.strip()) == ("", str(ranks | {"place/entry": 1}))


@needs_old_python
def test_static_graphs_slide_trim_and_take_turns(layer, tmp_path):
    (original, model), x = layer, readings(LONG + 20)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys, numpy as np; sys.path.insert(0, sys.argv[1] + '/check.pyz'); import attn_runtime\n"
        "model, x = attn_runtime.load(sys.argv[1]), np.load('x.npy')\n"
        "one, other = model.stream(window=140), model.stream()\n"
        "for part in np.split(x, [1, 70, 71, 135, 150], 1):\n"
        "    if one.position < 72: one.feed(-x[:, :65]); one.trim(65)\n"
        "    other.feed(-part[:, :20]); last = one.feed(part)\n"
        "np.save('y.npy', last['output'])"
    )
    process = run(OLD_PYTHON, "-c", script, model.bundle.path, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy")[:, -1], original(x[:, -140:])[:, -1], atol=2e-4)


@pytest.mark.slow
def test_a_model_without_attention_or_positions_has_no_limit(deploy):
    x = keras.Input((None, 6))
    original = keras.Model(
        x, layers.GRU(32, return_sequences=True)(layers.Conv1D(32, 3, padding="causal")(x))
    )
    (got,) = deploy(original, stream=True, seq_len=8).stream().feed(readings(40, width=6)).values()
    np.testing.assert_allclose(got, original(readings(40, width=6)), atol=1e-4)


@pytest.mark.slow
def test_padding_that_looks_ahead_is_refused(deploy):
    with pytest.raises(AttnError, match=r"has padding \(0\)"):
        deploy(build("padding id"), stream=True, seq_len=LENGTH).stream().feed(np.array([[3, 0]]))
    x = keras.Input((12, 8))

    def masked(value):
        y = layers.Dense(8)(layers.Masking(value, name="hide")(x))
        return keras.Model(x, layers.MultiHeadAttention(2, 4)(y, y, use_causal_mask=True))

    stream = deploy(masked(0), stream=True).stream()
    stream.feed(np.eye(8)[None, :2])
    with pytest.raises(AttnError, match=r"has padding \(0\)"):
        stream.feed(np.zeros((1, 1, 8)))
    with pytest.raises(AttnError, match="'hide' masks"):
        deploy(masked(-1), stream=True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
def test_each_precision(export, format, precision):
    calibration = np.random.default_rng(0).normal(size=(40, LENGTH, 6)).astype(np.float32)
    result = export(
        build("convolutions"), format=format, precision=precision, stream=True, calibration=calibration
    )
    whole, streamed = result.parity.outputs.values()
    # ONNX quantizes a single position with a zero point, which gains up to a bit.
    gain = 6 if (format, precision) == ("onnx", "int8") else 1
    assert -1 <= streamed.snr_db - whole.snr_db <= gain


def _after(make):
    x = keras.Input((12, 8))
    y = layers.Dense(8)(x)
    y = layers.MultiHeadAttention(2, 4)(y, y, use_causal_mask=True)
    return keras.Model(x, layers.Dense(3)(make(y)))


class _Centred(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=1, keepdims=True)


class _Sorted(layers.Layer):
    def call(self, x):
        return ops.take_along_axis(x, ops.argsort(x), -1)


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda y: layers.MultiHeadAttention(2, 4, name="open")(y, y), "'open' looks ahead"),
        (lambda y: layers.Conv1D(8, 3, padding="same", name="wide")(y), "'wide' looks ahead"),
        (
            lambda y: layers.Bidirectional(layers.GRU(4, return_sequences=True), name="both")(y),
            "'both.*looks ahead",
        ),
        (lambda y: _Centred(name="centred")(y), "'centred' looks ahead"),
        (lambda y: _Sorted(name="sorted")(y), "'sorted' cannot stream"),
        (lambda y: layers.Flatten()(y), "a weight of its own for each position"),
        (lambda y: y[:, 0], "code after layer 'multi_head.*one position, and not the last"),
        (lambda y: ops.mean(y[:, :10], 1), "by their fixed place"),
        (lambda y: ops.mean(y[:, -4:], 1), "a run of positions from the end"),
        (lambda y: layers.MultiHeadAttention(2, 4, name="open")(y, y)[:, -1], "'open' looks ahead"),
        (lambda y: layers.GRU(4, go_backwards=True, name="back")(y), "'back' looks ahead"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(export, make, phrase):
    with pytest.raises(AttnError, match=phrase):
        export(_after(make), stream=True)


def test_the_gate_fails_a_wrong_step_beside_a_right_model(export, monkeypatch):
    cached = Step.cached

    def forgetful(step, new):
        cache, new = cached(step, new)
        return 0.5 * cache, new

    monkeypatch.setattr(Step, "cached", forgetful)
    with pytest.raises(attn_export.ParityError, match="stream/output") as caught:
        export(causal=True, stream=True, d_model=32, precision="int8")
    assert caught.value.result.parity.outputs["output"].snr_db > 30


def test_a_bundle_without_steps_says_how_to_get_them(shared_bundle):
    with pytest.raises(AttnError, match="--stream"):
        attn_runtime.load(shared_bundle).stream()


@pytest.mark.slow
def test_the_commands(tmp_path, format):
    assert_refused(cli(format, "--stream", "--out", tmp_path / "b"), "'attention' looks ahead", "--causal")
    assert (
        cli(format, "--int8", "--causal", "--stream", "--d-model", 64, "--out", tmp_path / "b").returncode
        == 0
    )
    np.save(tmp_path / "x.npy", np.random.default_rng(1).random((4, 10, 64), np.float32))
    for words in (["check"], ["check", "--data", tmp_path / "x.npy"]):
        assert "stream/output" in cli(*words, tmp_path / "b").stdout
    assert "one step after" in cli("bench", tmp_path / "b", "--seconds", "0.1").stdout
    assert cli("inspect", tmp_path / "b").returncode == cli("report", tmp_path / "b").returncode == 0
