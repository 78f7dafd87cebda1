"""The check must be able to fail."""

import dataclasses
import json

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export import ParityError, pipeline
from attn_export.data.dataset import open_data
from attn_export.data.split import split
from attn_export.options import Options
from attn_export.sites.survey import Survey
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.bundle.task import Classification, Task
from attn_runtime.commands.display import parity_text
from attn_runtime.interpreters import runtimes
from attn_runtime.verify.device_check import check_model
from attn_runtime.verify.parity import Case, compare
from tests.conftest import cli, contents
from tests.reference import attention, normal, random_weights, snr

WEIGHTS, X = random_weights(), normal(8, 10, 64)
SIGNATURE = Signature(
    (TensorSpec("x", "float32", (BATCH, SEQ, 64)),),
    (
        TensorSpec("output", "float32", (BATCH, SEQ, 64)),
        TensorSpec("attention_weights", "float32", (BATCH, 4, SEQ, SEQ), role=Role.ATTENTION),
    ),
    2,
    (Axis(SEQ, (10,)),),
)
RIGHT = attention(WEIGHTS, 4, X)
UNSCALED = WEIGHTS | {name: 4 * WEIGHTS[name] for name in ("wq/kernel", "wq/bias")}


def judge(actual, expected=RIGHT):
    return compare(SIGNATURE, Task(), [(Case({"x": X}, expected), actual)], 25)


@pytest.mark.parametrize(
    ("actual", "phrase"),
    [
        (RIGHT | {"attention_weights": RIGHT["attention_weights"][:, ::-1]}, "attention_weights has an SNR"),
        (attention(UNSCALED, 4, X), "output has an SNR"),
        (RIGHT | {"output": np.where(X > 3, np.nan, RIGHT["output"])}, "NaN"),
        ({"output": RIGHT["output"]}, "attention_weights is missing"),
        (RIGHT | {"output": RIGHT["output"][:, :5]}, "has shape"),
    ],
)
def test_wrong_outputs_fail(actual, phrase):
    assert judge(RIGHT).passed
    assert phrase in judge(actual).failures[0]


def test_one_ruined_sample_fails_though_the_mean_is_good():
    expected = {name: array.copy() for name, array in RIGHT.items()}
    expected["output"][3] *= 0.003
    noisy = expected | {"output": expected["output"] + 0.003 * normal(*X.shape, seed=9)}
    parity = judge(noisy, expected)
    assert parity.worst_snr_db > 45
    assert "on the worst sample (1 of 8 miss)" in parity.failures[0]


def test_a_scalar_near_zero_is_no_failure():
    signature = dataclasses.replace(SIGNATURE, outputs=(TensorSpec("y", "float32", (BATCH, 1)),))
    wanted = np.array([[1.0], [-2], [1e-5], [0], [3], [1], [-1], [2]])
    for error, passes in ((0.01, True), (np.eye(8)[:, 2:3], False)):
        pairs = [(Case({"x": X}, {"y": wanted}), {"y": wanted + error})]
        assert compare(signature, Task(), pairs, 25).passed == passes


def test_one_damaged_head_fails_though_the_mean_is_good():
    expected = attention(WEIGHTS, 16, X)
    damaged = expected["attention_weights"] * np.where(np.arange(16) == 2, 0.85, 1)[:, None, None]
    parity = judge(expected | {"attention_weights": damaged}, expected)
    assert parity.worst_snr_db > 25
    assert "16.5 dB in head 2" in parity.failures[0]


@pytest.mark.parametrize("role", [Role.VALUES, Role.RANKING])
def test_integer_outputs_are_judged_by_agreement(role):
    signature = dataclasses.replace(
        SIGNATURE, outputs=(TensorSpec("y", "int32", (BATCH, SEQ, 5), role=role),)
    )
    wanted = np.argsort(normal(8, 10, 200))[..., :5]

    def passes(got):
        return compare(signature, Task(), [(Case({"x": X}, {"y": wanted}), {"y": got})], 25).passed

    assert passes(np.where(normal(8, 10, 5) > 2, 199 - wanted, wanted))  # a few, however far off
    assert not passes(wanted + 1)  # all, however near
    assert not passes(np.concatenate([wanted[:7], wanted[:1]]))
    assert passes(wanted[..., ::-1]) == (role is Role.RANKING)


@pytest.mark.slow
def test_one_damaged_graph_is_not_published(export, format, monkeypatch):
    lowered = Survey.lowered

    def damaged(survey, plan, dialect):
        def forward(inputs):
            outputs = lowered(survey, plan, dialect)(inputs)
            return outputs | {"output": outputs["output"] * (0.85 if inputs["x"].shape[1] == 16 else 1)}

        return forward

    monkeypatch.setattr(Survey, "lowered", damaged)
    options = {"seq_len": [16, 32, 64, 128], "padding_mask": True, "calibration": normal(100, 128, 64)}
    with pytest.raises(ParityError, match=r"16\.\d dB in the graph for length 16") as raised:
        export(random_weights(gain=1), format=format, precision="int8", **options)
    assert raised.value.result.parity.outputs["output"].snr_db > 25


def test_the_hold_out_is_drawn_from_the_whole_stream():
    original, order = open_source(None, Options(d_model=8, heads=2, seq_len=2), None), np.arange(1000)
    data = (order[:, None, None] + np.zeros((2, 8))).astype(np.float32)
    drawn = [
        [int(one["x"].max()) for one in split(open_data(data), original, seed, list)[1].held_out]
        for seed in (0, 0, 1)
    ]
    assert drawn[0] == drawn[1] != drawn[2]
    assert {index % 5 for index in drawn[0]} == {index // 200 for index in drawn[0][:24]} == set(range(5))


def test_the_mean_output_fails_even_at_a_high_snr():
    expected = RIGHT | {"output": RIGHT["output"] + 1000}
    parity = judge(expected | {"output": np.broadcast_to(expected["output"].mean(0), X.shape)}, expected)
    assert parity.outputs["output"].snr_db > 50
    assert "does not follow its input" in parity.failures[0]


def test_checking_nothing_is_no_pass(bundle, monkeypatch):
    assert not compare(SIGNATURE, Task(), [], 25).passed
    monkeypatch.setattr(runtimes, "is_installed", lambda runtime: False)
    with pytest.raises(AttnError, match=r"not installed\. Run `pip install"):
        attn_runtime.check(bundle)


def test_a_faulty_conversion_is_not_published(bundle, format, monkeypatch):
    before, convert = contents(bundle.parent), pipeline.convert

    def faulty(format, survey, plan, half):
        wrong = dataclasses.replace(plan.projections["attention/out"], bias=np.ones(64, np.float32))
        return convert(format, survey, plan.updated({"attention/out": wrong}), half)

    monkeypatch.setattr(pipeline, "convert", faulty)
    with pytest.raises(ParityError, match="nothing was written"):
        attn_export.export(d_model=64, format=format, out=bundle)
    assert contents(bundle.parent) == before


@pytest.mark.slow
def test_an_unreachable_threshold_exits_1(tmp_path):
    process = cli("tflite", "--int8", "--d-model", 64, "--min-snr", 70, "--json", "--out", tmp_path / "out")
    assert process.returncode == 1
    assert json.loads(process.stdout)["passed"] is False
    assert not (tmp_path / "out").exists()


def test_a_device_that_computes_wrongly_fails_and_shows_drift(bundle, monkeypatch):
    assert min(attn_runtime.check(bundle, threads=1).drift_snr_db.values()) > 60
    run = attn_runtime.Model.run
    monkeypatch.setattr(
        attn_runtime.Model, "run", lambda *both: {name: 1.2 * one for name, one in run(*both).items()}
    )
    result = attn_runtime.check(bundle)
    assert not result.passed
    assert result.drift_snr_db["output"] == pytest.approx(14, abs=0.1)


def test_a_device_may_double_the_error_and_no_more(export, monkeypatch):
    """With a threshold just under the host's own result, so that the slack alone decides."""
    model = attn_runtime.load(export(WEIGHTS, precision="int8", attention_weights=False).bundle)
    host = check_model(model)
    model.variant = dataclasses.replace(model.variant, min_snr=host.parity.worst_snr_db - 0.1)
    run = model.run
    for times, passes in ((1.8, True), (2.3, False)):

        def worse(feed, times=times):
            exact = attention(WEIGHTS, 4, feed["x"])["output"]
            return {"output": (exact + times * (run(feed)["output"] - exact)).astype(np.float32)}

        monkeypatch.setattr(model, "run", worse)
        assert check_model(model).passed == passes


def classified(wanted, got, role=Role.VALUES, min_snr=25):
    output = TensorSpec("y", "float32", (BATCH, wanted.shape[1]), role=role)
    signature = Signature((TensorSpec("x", "float32", (BATCH, 1)),), (output,), 1)
    pairs = [(Case({"x": wanted[:, :1]}, {"y": wanted}), {"y": got})]
    return compare(signature, Classification("y"), pairs, min_snr)


def test_other_labels_fail_even_at_a_high_snr():
    wanted = normal(64, 1) + 0.01 * normal(64, 3, seed=7)
    swapped = np.concatenate([wanted[:32, ::-1], wanted[32:]])
    assert classified(wanted, wanted).passed
    assert "top-1 agreement: 64 of 64" in parity_text(classified(wanted, wanted))
    parity = classified(wanted, swapped)
    assert parity.worst_snr_db > 35
    assert "top-1 agreement" in parity.failures[0]


@pytest.mark.parametrize("role", [Role.PROBABILITIES, Role.SIGMOID])
def test_a_certain_classifier_is_judged_on_log_probabilities(role):
    def chances(logits):
        both = np.exp(np.hstack([logits, 0 * logits]), dtype=float)
        return (both / both.sum(1, keepdims=True)).astype(np.float32)[:, : 1 if role is Role.SIGMOID else 2]

    logits = 10 * np.sign(normal(64, 1))
    for share, passes in ((0.01, True), (0.1, False)):
        wanted, got = chances(logits), chances(logits * (1 + share * normal(64, 1, seed=7)))
        parity = classified(wanted, got, role)
        assert snr(wanted, got) > 70
        assert parity.worst_snr_db == pytest.approx(-20 * np.log10(share), abs=1.5)
        assert parity.passed == passes
    exact = chances(15 * normal(64, 1))
    assert classified(exact, np.nextafter(exact, np.float32(0.5)), role, min_snr=80).passed


def test_probabilities_are_also_judged_as_they_are():
    """Among many classes, the unlikely ones make most of the logarithms' energy."""
    logits = 3 * normal(30, 1000)
    wanted, got = (np.exp(one) for one in (logits, logits + 0.2 * normal(30, 1000, seed=7)))
    parity = classified(*(one / one.sum(1, keepdims=True) for one in (wanted, got)), Role.PROBABILITIES)
    assert parity.worst_snr_db > 30
    assert parity.failures[0].endswith("as probabilities")


@pytest.mark.slow
def test_the_budget_gives_an_int4_site_int8_before_float(export, format):
    weights = random_weights(gain=2.5)
    plain = export(weights, format=format, precision="int4", min_snr=1).parity.worst_snr_db
    (model,) = export(weights, format=format, precision="int4", min_snr=plain + 6).models
    assert (model.sites, model.float_sites) == ({"attention/qkv": "int8", "attention/out": "int4"}, ())


def test_the_budget_keeps_the_noisiest_site_in_float(export, format):
    weights = random_weights(gain=2.5)  # sharp attention makes Q and K the noisy part
    plain = export(weights, format=format, precision="int8").parity.worst_snr_db
    result = export(weights, format=format, precision="int8", min_snr=plain + 4)
    assert result.models[0].float_sites == ("attention/qkv",)
    assert result.models[0].sites == {"attention/qkv": "float32", "attention/out": "int8"}
    assert (
        snr(attention(weights, 4, X)["output"], attn_runtime.load(result.bundle).run(X)["output"]) > plain + 4
    )


def test_check_on_new_data(bundle, tmp_path):
    result = attn_export.check_data(bundle, X)
    assert (result.passed, result.parity.samples) == (True, 8)
    assert result.parity.outputs["output"].snr_db == pytest.approx(
        snr(RIGHT["output"], attn_runtime.load(bundle).run(X)["output"]), abs=0.1
    )
    assert not attn_export.check_data(bundle, 100 * X).passed

    moved = (bundle.parent / "weights.npz").rename(tmp_path / "moved.npz")
    with pytest.raises(AttnError, match=r"is gone\. Name it with --source"):
        attn_export.check_data(bundle, X)
    assert attn_export.check_data(bundle, X, source=moved).passed
    np.savez(moved, **random_weights(seed=5))
    with pytest.raises(AttnError, match="has changed"):
        attn_export.check_data(bundle, X, source=moved)


def test_logits_are_judged_by_their_divergence():
    ids = TensorSpec("ids", "int32", (BATCH, SEQ))
    logits = TensorSpec("logits", "float32", (BATCH, SEQ, 500), role=Role.LOGITS)
    signature, wanted = Signature((ids,), (logits,), 1, (Axis(SEQ, (6,)),)), 3 * normal(40, 6, 500) - 100

    def judged(got):
        pairs = [(Case({"ids": np.zeros((40, 6), np.int32)}, {"logits": wanted}), {"logits": got})]
        return compare(signature, Task(output="logits"), pairs, 25)

    shifted = judged(wanted + 7)
    assert shifted.passed and shifted.task["top_token_agreement"] == 1
    # Only the likeliest token is wrong, which the SNR of 500 hardly shows.
    blunted = wanted - 5 * (wanted == wanted.max(-1, keepdims=True))
    before, after = (np.exp(one + 100, dtype=float) for one in (wanted, blunted))
    before, after = (one / one.sum(-1, keepdims=True) for one in (before, after))
    everywhere = judged(blunted)
    assert everywhere.task["kl_divergence"] == pytest.approx(
        (before * np.log(before / after)).sum(-1).mean(), rel=1e-3
    )
    assert everywhere.outputs["logits"].snr_db > 20 and "KL divergence" in everywhere.failures[0]
    assert "on the worst sample" in judged(np.concatenate([blunted[:1], wanted[1:]])).failures[0]
