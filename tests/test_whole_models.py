"""int8 wherever it counts, and what makes whole models fast. Speed itself is the benchmarks' business."""

import threading
import time
from dataclasses import replace

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import attn_runtime
from attn_export.options import Options
from attn_export.planning.calibration import observe
from attn_export.planning.planner import draft_plan, make_plan, recipes_for
from attn_export.sites import dialect
from attn_export.sites.survey import take_survey
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.interpreters import workers
from tests.checkpoints import checkpoint, sentences
from tests.int8_models import MODELS, attend, built
from tests.reference import normal, snr, structured


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def worst_sample(model, deployed, x):
    pairs = zip(keras.tree.flatten(model(x)), deployed.run(x).values(), strict=True)
    return min(
        snr(*rows) for expected, actual in pairs for rows in zip(np.asarray(expected), actual, strict=True)
    )


def planned(model, data, format="tflite", **changes):
    options = Options(format, "int8")
    survey = take_survey(open_source(model, options, None))
    draft = draft_plan(survey, observe(survey, [{"x": one[None]} for one in data], 0))
    return make_plan(draft, replace(recipes_for(options, draft, survey.original)[0], **changes))


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_computes_in_int8(export, format, name):
    model, x = MODELS[name]()
    result = export(model, format=format, precision="int8", calibration=x[8:])
    (file,) = result.models
    assert set(file.sites.values()) == {"int8"}
    assert all("attention scores" in one.reason or one.multiply_adds < 0.2 for one in file.coverage.leftovers)
    assert worst_sample(model, attn_runtime.load(result.bundle), x[:8]) > 27


@pytest.mark.parametrize("name", ["convolutions", "recurrent"])
def test_rewritten_layers_are_exact_in_float32(deploy, name):
    model, x = MODELS[name]()
    assert worst_sample(model, deploy(model), x[:8]) > 100


@pytest.mark.slow
def test_a_long_recurrence_is_a_loop(deploy, format, monkeypatch):
    monkeypatch.setattr(dialect, "MAX_UNROLLED_STEPS", 4)
    model, x = MODELS["recurrent"]()
    assert worst_sample(model, deploy(model, format=format, precision="int8"), x[:8]) > 27


@pytest.mark.slow
def test_a_tied_table_is_stored_once(export, format):
    table = layers.ReversibleEmbedding(4000, 64)
    model = built((8,), lambda ids: table(attend(table(ids)), reverse=True), "int32")
    assert export(model, format=format, precision="int8").models[0].bytes < 1.5 * 4000 * 64


@pytest.mark.slow
def test_rows_and_future_tokens_never_affect_each_other(deploy, format):
    def body(x):
        h = layers.LayerNormalization()(layers.Conv1D(64, 3, padding="causal")(x))
        return layers.Dense(64)(h + attend(h, use_causal_mask=True))

    x = normal(24, 12, 16)
    deployed = deploy(built((12, 16), body), format=format, precision="int8", calibration=x)
    changed = np.concatenate([x[:1, :7], 50 * x[:1, 7:]], 1)
    (first,), (second,) = (deployed.run(one).values() for one in (x[:1], changed))
    np.testing.assert_array_equal(first[:, :7], second[:, :7])


def test_one_scale_only_for_one_unpadded_row_that_sees_itself_whole():
    def shares(batch=None, **call):
        x = keras.Input((16, 64), batch_size=batch, name="x")
        h = layers.LayerNormalization()(x)
        plan = planned(keras.Model(x, layers.Dense(64)(attend(h, **call))), normal(24, 16, 64), "onnx")
        return any(projection.one_scale for projection in plan.projections.values())

    assert (shares(), shares(batch=2), shares(use_causal_mask=True)) == (True, False, False)


def test_no_shared_scale_beside_attention_that_may_be_causal():
    def body(x):
        h = attend(layers.LayerNormalization()(x))
        return layers.Dense(64)(layers.GroupQueryAttention(16, 4, 2)(h, h, use_causal_mask=True))

    assert not take_survey(open_source(built((16, 64), body), Options(), None)).wiring.may_share_scale


def test_conditioning_is_chosen_only_where_it_pays():
    model = built((16, 256), layers.Dense(256, name="y"))
    spikes = 30 * np.eye(256, dtype=np.float32)[np.random.default_rng(0).integers(256, size=(24, 16))]
    calm, spiky = (planned(model, normal(24, 16, 256) + one).projections["y"] for one in (0, spikes))
    assert (calm.gain, calm.rotation, spiky.rotation) == (None, 1, 16)


def test_a_gain_folds_into_a_norm_only_if_nothing_else_reads_it(deploy):
    def model(also_read):
        def body(x):
            h = layers.LayerNormalization(gamma_initializer=keras.initializers.RandomUniform(0.1, 9))(x)
            return layers.Dense(64, name="y")(h) + (h if also_read else x)

        return built((16, 64), body)

    data = structured(32)
    for also_read in (False, True):
        one = model(also_read)
        projection = planned(one, data, time_price=0).projections["y"]
        assert (projection.gain is not None, projection.is_folded) == (True, not also_read)
        assert worst_sample(one, deploy(one, precision="int8", calibration=data), data[:4]) > 35


@pytest.fixture(scope="module")
def encoder(format, tmp_path_factory):
    import attn_export

    folder = tmp_path_factory.mktemp("free")
    source = checkpoint(folder, "bert-cls")
    options = {"format": format, "precision": "int8", "calibration": sentences(40)}
    return source, attn_export.export(source, out=folder / "bundle", **options).bundle


@pytest.mark.slow
def test_text_runs_at_its_own_length(encoder, monkeypatch):
    model, original = attn_runtime.load(encoder[1]), open_source(encoder[0], Options(), None)
    interpreter, seen = model.runner._open(), []
    monkeypatch.setattr(
        model.runner,
        "_interpreter",
        lambda graph, feed, threads: (
            seen.append(feed["input_ids"].shape[1]) or interpreter(graph, feed, threads)
        ),
    )
    ids = np.random.default_rng(0).integers(5, 29, (1, 34)).astype(np.int32)
    for length in (34, 1, 17, 5):
        short = {"input_ids": ids[:, :length], "attention_mask": np.ones((1, length), np.int32)}
        alone = model.run(short)["embedding"]
        assert snr(original.expected(short)["embedding"], alone) > 28
        padded = {"input_ids": ids, "attention_mask": np.arange(34)[None] < length}
        np.testing.assert_array_equal(model.run(padded)["embedding"], alone)
    assert seen == [34, 34, 1, 1, 17, 17, 5, 5]
    assert "block1/attention/q" in model.variant.sites  # the last block asks for the first token only


def test_every_static_graph_of_the_bare_file_gives_the_same(encoder, format):
    if format == "onnx":
        pytest.skip("an ONNX file has one graph")
    model, bare = attn_runtime.load(encoder[1]), Interpreter(str(encoder[1] / "model.tflite"))
    bare.allocate_tensors()
    for name, length in (("length_16", 16), ("length_32", 32), ("serving_default", 34)):
        run = bare.get_signature_runner(name)
        assert [list(one["shape_signature"]) for one in run.get_input_details().values()] == [[1, length]] * 2
        feed = {
            "input_ids": np.arange(length, dtype=np.int32)[None],
            "attention_mask": np.ones((1, length), np.int32),
        }
        assert snr(model.run(feed)["embedding"], run(**feed)["embedding"]) > 100


def test_workers_share_a_list_and_keep_its_order(encoder, monkeypatch):
    texts, threads = sentences(200, seed=3), set()
    expected = attn_runtime.load(encoder[1], threads=1).embed(texts)
    for name in ("WORKER_WORK", "WORKERS_WORK"):
        monkeypatch.setattr(workers, name, 0)
    model = attn_runtime.load(encoder[1], threads=3)

    def note_thread(done):
        if not threads:  # on a busy machine, one worker could finish this short list before another starts
            time.sleep(0.3)
        threads.add(threading.get_ident())

    np.testing.assert_array_equal(model.embed(texts, progress=note_thread), expected)
    assert len(threads) > 1
    ids = np.random.default_rng(0).integers(5, 29, (40, 9))
    np.testing.assert_array_equal(
        model.run(ids)["embedding"], [model.run(one[None])["embedding"][0] for one in ids]
    )
    with pytest.raises(AttnError, match="length 40"):
        model.run_all([{"input_ids": ids[:1]}] * 9 + [{"input_ids": np.ones((1, 40), int)}])


def test_graphs_are_loaded_when_first_needed_from_one_copy(export, monkeypatch):
    bundle = export(d_model=32, padding_mask=True, seq_len=[2, 4, 8]).bundle
    loaded, allocate = [], Interpreter.allocate_tensors
    monkeypatch.setattr(
        Interpreter,
        "allocate_tensors",
        lambda self: loaded.append(list(self.get_signature_list())) or allocate(self),
    )
    model = attn_runtime.load(bundle, threads=1)
    for length in (7, 1, 8):
        model.run(normal(2, length, 32))
    assert loaded == [["length_2"], ["serving_default"]]


def test_accuracy_is_traded_for_speed_only_where_there_is_some_to_spare(deploy):
    model, x = built((16, 64), lambda x: layers.Dense(64)(layers.Dense(64)(x))), normal(40, 16, 64)
    roomy, tight = (deploy(model, precision="int8", calibration=x, min_snr=least) for least in (25, 35))
    assert roomy.variant.recipe["time_price"] > tight.variant.recipe["time_price"]


class _Shifted(keras.layers.Layer):
    def build(self, shape):
        self.shift = self.add_weight(shape[1:])

    def call(self, x):
        return x + self.shift


def test_a_class_whose_name_starts_with_an_underscore(deploy):
    x, given = keras.Input((8, 16)), np.random.default_rng(0).normal(size=(2, 8, 16)).astype(np.float32)
    model = keras.Model(x, _Shifted()(_Shifted()(x)))
    (output,) = deploy(model).run(given).values()
    np.testing.assert_allclose(output, model(given), atol=1e-6)
