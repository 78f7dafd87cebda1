"""The check must be able to fail."""

import dataclasses
import json

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export import ParityError, pipeline
from attn_runtime import AttnError
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.bundle.task import Task
from attn_runtime.interpreters import runtimes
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
