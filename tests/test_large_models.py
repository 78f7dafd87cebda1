"""What language models of real sizes need, shown on tiny ones: long contexts, little memory, and int4."""

import math
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import attn_runtime
from attn_export import pipeline
from attn_export.bundle.result import result_text
from attn_export.formats.stand_ins import packed_columns
from attn_export.options import Options
from attn_export.planning.diagnostics import with_rounded
from attn_export.planning.planner import BASIS_PASSES, draft_plan, make_plan, recipes_for, with_int8
from attn_export.planning.sensitivity import rounding_costs
from attn_export.quantize import rounding, spill
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import take_survey
from attn_export.sources.hub.capacity import weight_count
from attn_export.sources.hub.registry import describe, opened
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.verify.measures import divergences
from tests.conftest import contents
from tests.decoders import decoder, recorded_decoders
from tests.reference import snr


def ids(rows, length):
    return {"input_ids": np.random.default_rng(0).integers(0, 250, (rows, length), np.int32)}


def surveyed(source):
    return take_survey(open_source(source, Options(), None))


@pytest.mark.slow
def test_the_context_is_the_checkpoints_own_and_right_past_what_the_export_judges(export, tmp_path, format):
    folder = decoder(tmp_path, "gemma3", max_position_embeddings=32_768, sliding_window=700)
    result = export(folder, format=format)
    stream, given = attn_runtime.load(result.bundle).stream(), ids(1, 3000)
    assert stream.limit == 8192
    assert "threshold 80 dB (a KL divergence of 1.6e-07)" in result_text(result)
    assert "The context is 8,192 tokens, of the checkpoint's 32,768" in result.notes[-1]
    expected = open_source(folder, Options(), None).expected(given)["logits"]
    assert snr(expected[:, -1:], stream.advance(given)["logits"]) > 80


def test_the_mask_of_a_long_sequence_is_that_of_a_short_one(tmp_path):
    original = open_source(decoder(tmp_path, "gemma3", max_position_embeddings=600), Options(), None)
    given = ids(1, 600)["input_ids"]
    long, short = (original.expected({"input_ids": given[:, :count]})["logits"] for count in (600, 100))
    assert snr(short, long[:, :100]) > 100
    thinned = original.expected({"input_ids": given}, positions=3)["logits"]
    assert snr(long[:, [0, 299, 599]], thinned) > 100


@pytest.mark.slow
def test_spilling_to_files_changes_no_byte(export, tmp_path, monkeypatch):
    folder, made = decoder(tmp_path, "qwen3"), []
    options = {"precision": "int4", "min_snr": 1}
    in_memory = contents(export(folder, **options).bundle)
    monkeypatch.setattr(spill, "LARGE_MODEL", 1)
    monkeypatch.setattr(spill, "LARGE_ARRAY", 1)
    monkeypatch.setattr(spill, "TemporaryFile", lambda own=spill.TemporaryFile: made.append(1) or own())
    assert contents(export(folder, **options).bundle) == in_memory
    assert len(made) > 20


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma3"])
def test_the_config_tells_the_number_of_weights(tmp_path, name):
    shapes = recorded_decoders()["checkpoints"][name]["tensors"].values()
    with opened(str(decoder(tmp_path, name))) as checkpoint:
        counted = weight_count(describe(checkpoint), checkpoint.size("vocab_size"))
    assert counted == sum(math.prod(shape) for shape in shapes if len(shape) == 2)


@pytest.mark.parametrize(
    ("precision", "free", "said"),
    [
        ("float32", 64e9, r"a file of 4\.\d GB, and the format's limit is 2.1 GB. Use --int8 or --int4, or"),
        ("int8", 4e9, r"GB of memory, and 4.0 GB are free. Use a model of up to 24\dM parameters"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_weights_are_read(
    export, tmp_path, monkeypatch, precision, free, said
):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 22}
    folder = decoder(tmp_path, "llama", **sizes)
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("attn_runtime.device.system.available_memory", lambda: free)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=64e9))
    with pytest.raises(AttnError, match=said):
        export(folder, precision=precision)


@pytest.mark.slow
def test_a_cache_that_would_outgrow_the_memory_is_an_error(export, tmp_path, monkeypatch):
    stream = attn_runtime.load(export(decoder(tmp_path, "llama")).bundle).stream()
    monkeypatch.setattr("attn_runtime.interpreters.cache.SMALL_BYTES", 0)
    with monkeypatch.context() as short, pytest.raises(AttnError, match="the cache needs"):
        short.setattr("attn_runtime.device.system.available_memory", lambda: 0)
        stream.advance(ids(1, 40))
    stream.advance(ids(1, 40))
    assert stream.position == 40


@pytest.mark.slow
def test_an_int4_file_computes_its_plan_and_holds_a_tied_table_once(export, tmp_path, monkeypatch, format):
    seen, convert = [], pipeline.convert
    monkeypatch.setattr(pipeline, "convert", lambda *given: seen.append(given) or convert(*given))
    result = export(decoder(tmp_path, "gemma3"), format=format, precision="int4", min_snr=1)
    (_, survey, plan, _), given = seen[-1], ids(1, 40)
    table = plan.projections["tokens"].weights
    assert (table.group, table.remainder.group, result.models[0].sites["tokens"]) == (32, 32, "int4")
    simulated = survey.original.run(survey.lowered(plan, Dialect()), given)["logits"]
    actual, exact = (
        attn_runtime.load(result.bundle).run(given)["logits"],
        survey.original.expected(given)["logits"],
    )
    assert snr(simulated, actual) > snr(exact, actual) + 12
    packed = packed_columns(table, 8 if format == "onnx" else 0).tobytes()
    assert (result.bundle / f"model.{format}").read_bytes().count(packed) == 1


def test_one_backward_pass_predicts_each_products_divergence(tmp_path):
    survey, given = surveyed(decoder(tmp_path, "qwen3")), ids(16, 24)
    original, draft = survey.original, draft_plan(survey, {})
    (recipe,) = recipes_for(Options(precision="int4"), draft, original)
    exact, rounded = make_plan(draft, recipe, BASIS_PASSES), make_plan(draft, recipe)
    costs, expected = rounding_costs(survey, exact, rounded, rounded.names, [given]), original.expected(given)

    def divergence(plan, name):
        logits = original.run(survey.lowered(with_rounded(exact, plan, [name]), Dialect()), given)["logits"]
        return divergences(expected["logits"], logits).sum()

    for name in ("tokens", "block0/attention/qkv", "block1/down"):
        assert 0.5 < costs[name] / 2 / divergence(rounded, name) < 2
    assert divergence(with_int8(draft, recipe, rounded, ["tokens"]), "tokens") < costs["tokens"] / 2 / 20


def test_a_wide_input_gets_the_feedback_of_a_narrow_one(monkeypatch):
    tokens = np.random.default_rng(0).standard_normal((20, 48), np.float32)
    narrow = rounding.Feedback.of(tokens.T @ tokens)
    monkeypatch.setattr(rounding, "_WIDE", 1)
    np.testing.assert_allclose(rounding.Feedback.of(tokens.T @ tokens).shares, narrow.shares, atol=1e-3)


def test_int4_gives_int8_to_the_layer_that_matters(export):
    given = keras.Input((64,))
    normal = keras.layers.LayerNormalization()(given)
    branches = [keras.layers.Dense(64, name=f"branch{n}")(normal) * (8 if n == 7 else 1) for n in range(12)]
    calibration = np.random.default_rng(0).standard_normal((99, 64), np.float32)
    result = export(
        keras.Model(given, keras.layers.Add()(branches)), precision="int4", calibration=calibration
    )
    assert [name for name, kind in result.models[0].sites.items() if kind != "int4"] == ["branch7"]
