"""Each step of the recipe earns its place, and calibration never does harm. Plans run in the simulator."""

from dataclasses import replace

import keras
import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from attn_export.formats.converter import convert
from attn_export.options import Options
from attn_export.planning.calibration import observe
from attn_export.planning.passes import condition
from attn_export.planning.passes.balance_heads import balance_heads
from attn_export.planning.passes.centre import centre
from attn_export.planning.passes.move_biases import move_biases
from attn_export.planning.planner import EXACT_PASSES, PASSES, draft_plan, make_plan
from attn_export.planning.recipe import candidates_for
from attn_export.quantize import rounding
from attn_export.quantize.statistics import RunningMoments
from attn_export.quantize.weights import Attention, Linear
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import take_survey
from attn_export.sources.loader import open_source
from attn_export.sources.single_layer import from_weights
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.backends import open_interpreter
from tests.decoders import decoder
from tests.reference import PARTS, normal, random_weights, snr, structured

INT8 = candidates_for(Options(precision="int8"), is_one_layer=False)[0]  # the one that gives most for speed


def layer_of(weights, heads=4, length=16):
    linears = (Linear(weights[f"{part}/kernel"], weights[f"{part}/bias"]) for part in PARTS)
    return take_survey(from_weights(Attention(heads, *linears), Options(seq_len=length), None))


def model_of(*stack, width=64):
    model = keras.Sequential([keras.Input((16, width), name="x"), *stack])
    return take_survey(open_source(model, Options(), None))


def drafted(survey, data=()):
    return draft_plan(survey, observe(survey, [{"x": sample[None]} for sample in data], 0))


def simulated(survey, plan, x):
    return next(iter(survey.original.run(survey.lowered(plan, Dialect()), {"x": x}).values()))


def accuracy(survey, draft, x, without=None):
    plan = make_plan(draft, INT8, [step for step in PASSES if step is not without])
    return snr(next(iter(survey.original.expected({"x": x}).values())), simulated(survey, plan, x))


def gain_of(step, survey, data):
    draft = drafted(survey, data[16:])
    return accuracy(survey, draft, data[:16]) - accuracy(survey, draft, data[:16], without=step)


def gain_without(step, monkeypatch, survey, data):
    draft = drafted(survey, data[16:])
    whole = accuracy(survey, draft, data[:16])
    monkeypatch.setattr(condition, step, lambda projection, setting: projection)
    return whole - accuracy(survey, draft, data[:16])


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(1, 9), st.integers(2, 40), st.integers(0, 99))
def test_every_pass_before_rounding_leaves_the_function_as_it_is(heads, depth, features, seed):
    survey, x = layer_of(random_weights(heads * depth, features, seed), heads, 5), normal(12, 5, features) + 1
    draft, expected = drafted(survey, x), survey.original.expected({"x": x})["output"]
    for count in range(len(EXACT_PASSES) + 1):
        assert snr(expected, simulated(survey, make_plan(draft, INT8, EXACT_PASSES[:count]), x)) > 90


@pytest.mark.parametrize("name", ["llama-biased", "qwen2", "qwen3-biased", "gpt2"])
def test_no_pass_before_rounding_changes_a_decoder(tmp_path, name):
    """They have shared key heads, biases under rotary positions, and norms on Q and K."""
    survey = take_survey(open_source(decoder(tmp_path, name), Options(seq_len=20), None))
    feed = {"input_ids": np.random.default_rng(0).integers(0, 250, (1, 20), np.int32)}
    for seen in ({}, observe(survey, [feed, feed], 0)):
        plan = make_plan(draft_plan(survey, seen), INT8, EXACT_PASSES)
        assert plan.projections["block1/attention/out"].is_balanced
        actual = survey.original.run(survey.lowered(plan, Dialect()), feed)
        assert snr(survey.original.expected(feed)["logits"], actual["logits"]) > 90


@pytest.mark.slow
@settings(max_examples=16)
@given(
    st.integers(0, 999),
    st.sampled_from([0, 1, 3, 30]),
    st.sampled_from([1, 0.05]),
    st.booleans(),
    st.booleans(),
)
def test_calibration_costs_under_3_db_at_any_scale_or_offset(seed, offset, share, has_bias, is_attention):
    random = np.random.default_rng(seed)
    mean = (offset * random.normal(size=64) * (random.random(64) < share)).astype(np.float32)
    data = structured(304, seed=seed) + mean
    weights = random_weights(seed=seed, gain=0.7 / data.std())
    weights = {name: array * (has_bias or "bias" not in name) for name, array in weights.items()}
    if is_attention:
        survey = layer_of(weights)
    else:
        keras.utils.set_random_seed(seed)
        survey = model_of(layers.Dense(128, bias_initializer="normal" if has_bias else "zeros"))
        survey = replace(survey, wiring=replace(survey.wiring, raw=frozenset()))  # so that both are int8
    # Loud inputs make attention pick single keys, so the error is a count of flips, and needs many samples.
    x, plans = data[48:], [make_plan(drafted(survey, given), INT8) for given in (data[:48], ())]
    for unlike in (x, x - x.mean((0, 1)), -x):
        for scaled in (1e-3 * unlike, unlike, 1e3 * unlike):
            expected = next(iter(survey.original.expected({"x": scaled}).values()))
            with_data, without = (snr(expected, simulated(survey, plan, scaled)) for plan in plans)
            assert with_data > without - 3


def test_a_table_with_spiky_rows_is_rotated():
    table = keras.layers.Embedding(40, 256)
    survey = take_survey(
        open_source(keras.Sequential([keras.Input((4,), dtype="int32", name="x"), table]), Options(), None)
    )
    rows, ids = normal(40, 256) + 1, np.array([[0, 1, 2, 3]], np.int32)
    for spike, is_rotated in ((3, False), (60, True)):
        rows[:2, 7] = spike
        table.set_weights([rows])
        plan = make_plan(drafted(survey), INT8)
        assert (next(iter(plan.tables.values())).mixing is not None) == is_rotated
        assert snr(rows[ids], simulated(survey, plan, ids)) > 40


def test_balancing_pays_when_a_heads_channels_are_uneven():
    weights, uneven = random_weights(gain=1), np.tile(np.geomspace(0.1, 10, 16), 4).astype(np.float32)
    weights["wv/kernel"] *= uneven
    weights["dense/kernel"] /= uneven[:, None]
    survey, data = layer_of(weights), structured(64)
    draft = drafted(survey, data[16:])
    output = make_plan(draft, INT8).projections["attention/out"]
    assert (output.gain, output.rotation) == (None, 1)  # it costs nothing at run time
    as_cheap = draft.updated({"attention/out": replace(draft.projections["attention/out"], is_balanced=True)})
    assert accuracy(survey, draft, data[:16]) > accuracy(survey, as_cheap, data[:16], balance_heads) + 6


def test_smoothing_pays_when_some_channels_are_always_loud(monkeypatch):
    weights, loud = random_weights(gain=1), np.where(np.arange(64) % 20, 1, 60).astype(np.float32)
    for part in PARTS[:3]:
        weights[f"{part}/kernel"] /= loud[:, None]
    assert gain_without("smoothed", monkeypatch, layer_of(weights), normal(64, 16, 64) * loud) > 6


def test_rotation_pays_when_each_token_has_its_own_loud_channel(monkeypatch):
    spikes = np.eye(256, dtype=np.float32)[np.random.default_rng(0).integers(256, size=(64, 16))]
    assert (
        gain_without(
            "rotated", monkeypatch, model_of(layers.Dense(64), width=256), normal(64, 16, 256) + 30 * spikes
        )
        > 3
    )


def test_moving_the_biases_pays_when_vs_is_large():
    weights = random_weights(gain=0.5)
    weights["wv/bias"] *= 30
    assert gain_of(move_biases, layer_of(weights), normal(64, 16, 64)) > 3


def test_centring_pays_where_the_bias_cancels_the_mean_and_does_nothing_elsewhere():
    dense, data = layers.Dense(128), normal(64, 16, 64) + 1013 * (np.arange(64) == 0).astype(np.float32)
    survey = model_of(dense)
    draft = drafted(survey, data)
    assert centre(draft, INT8).projections[dense.name].centre is None
    dense.bias.assign(-1013 * dense.kernel[0])
    assert gain_of(centre, survey, data) > 20


def test_error_feedback_pays_on_correlated_inputs():
    x = (normal(2000, 8) @ normal(8, 64, seed=2) + 0.1 * normal(2000, 64, seed=3)).astype(np.float32)
    kernel = normal(64, 32, seed=4)
    scales = rounding.column_scales(kernel, 8)
    with_feedback = rounding.round_with_feedback(kernel, scales, rounding.Feedback.of(x.T @ x), 8)
    plain = rounding.round_nearest(kernel, scales, 8)
    assert snr(x @ kernel, x @ (with_feedback * scales)) > snr(x @ kernel, x @ (plain * scales)) + 6


def test_gradient_weighting_pays_when_one_token_draws_the_attention(monkeypatch):
    weights, data = random_weights(gain=0.7), normal(96, 16, 64)
    data[:, 1:, 32:] *= 300  # loud in the tokens that nothing attends to
    data[:, 0, 0] += 8  # K makes every query attend to this one
    weights["wq/kernel"][:], weights["wq/bias"][:] = 0, 1
    weights["wk/kernel"][:], weights["wk/kernel"][0] = 0, 1
    survey, add = layer_of(weights), RunningMoments.add
    weighted = accuracy(survey, drafted(survey, data[32:]), data[:32])
    monkeypatch.setattr(RunningMoments, "add", lambda self, tokens, gradients=None: add(self, tokens))
    assert weighted > accuracy(survey, drafted(survey, data[32:]), data[:32]) + 1


@pytest.fixture(scope="module")
def planned(format):
    survey = layer_of(random_weights(gain=1))
    plan = make_plan(drafted(survey, structured(32)), candidates_for(Options(format, "int8"), True)[0])
    return survey, plan, convert(format, survey, plan)


def test_the_file_holds_the_planned_integers(planned, format):
    _, plan, content = planned
    if format == "tflite":
        interpreter = Interpreter(model_content=content)
        named = [one for one in interpreter.get_tensor_details() if ":weights" in one["name"]]
        found = [(one["name"], interpreter.get_tensor(one["index"])[:, 0, 0].T) for one in named]
    else:
        initializers = onnx.load_from_string(content).graph.initializer
        found = [(one.name, onnx.numpy_helper.to_array(one)) for one in initializers]
    for site, projection in plan.projections.items():
        stored = np.hstack([values for name, values in found if name.startswith(f"{site}:weights")])
        assert stored.dtype == np.int8
        np.testing.assert_array_equal(stored, projection.weights.values)


def test_the_simulator_agrees_with_the_real_kernels(planned, format):
    (survey, plan, content), x = planned, structured(32, seed=5)
    run = open_interpreter(runtimes.FOR_FORMAT[format][0], content, 1)
    real = np.concatenate([run("serving_default", {"x": pair})["output"] for pair in np.split(x, 16)])
    expected = survey.original.expected({"x": x})["output"]
    assert snr(expected, real) == pytest.approx(snr(expected, simulated(survey, plan, x)), abs=1)


def test_the_survey_records_which_layer_feeds_which():
    stack = [
        layers.Dense(128, name="first"),
        layers.LayerNormalization(name="norm"),
        layers.Dense(64, name="second"),
    ]
    wiring = model_of(*stack).wiring
    assert (wiring.feeder, wiring.raw) == ({"second": "norm"}, {"first"})


@pytest.mark.parametrize("samples", [3, 40])
def test_channels_that_were_silent_in_calibration_may_wake_up(samples):
    survey, awake = model_of(layers.Dense(64), width=256), np.abs(normal(64, 16, 256))
    survey = replace(survey, wiring=replace(survey.wiring, raw=frozenset()))
    asleep = awake[16 : 16 + samples] * np.where(np.arange(256) % 8, 1e-4, 1).astype(np.float32)
    with_data, without = (accuracy(survey, drafted(survey, data), awake[:16]) for data in (asleep, ()))
    assert with_data > without - 6


def test_a_norm_takes_over_the_centre_with_the_gain():
    norm, dense = layers.LayerNormalization(), layers.Dense(64)
    survey, data = model_of(layers.Dense(64), norm, dense), normal(48, 16, 64)
    norm.gamma.assign(np.exp(normal(64, seed=2)))
    norm.beta.assign(40 * normal(64, seed=3))
    dense.bias.assign(-norm.beta.numpy() @ dense.kernel.numpy())
    draft = drafted(survey, data[16:])
    folded = make_plan(draft, INT8).projections[dense.name]
    assert folded.is_folded and folded.centre is not None
    assert accuracy(survey, draft, data[:16]) > 30
