import keras
import numpy as np
import pytest
from keras import layers

import attn_runtime
from attn_export import ParityError
from attn_export.formats.reader import read_model
from attn_export.formats.tflite import integer as tflite_integer
from attn_export.integer import lowering
from attn_export.integer.evaluation import results
from attn_export.integer.graph import Grid, IntegerGraph, Node
from attn_export.integer.planner import Planner
from attn_export.integer.samples import Samples
from attn_export.integer.tracing import integer_graph
from attn_export.options import Options
from attn_export.planning.planner import draft_plan
from attn_export.progress import Progress
from attn_export.sites.survey import take_survey
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.bundle.signature import Signature
from tests.integer_models import MODELS, STEPS, block, built, normalised
from tests.reference import attention, normal, random_weights, snr

INTEGER = {"precision": "integer-only"}
EVERY_FORM = lowering.Style(True, True, True, True, True)


def planner_of(model, x):
    survey = take_survey(open_source(model, Options(), None))
    samples = Samples(survey.original.signature, np.random.default_rng(0))
    samples.add({"x": row[None]} for row in x)
    return Planner(survey.original, integer_graph(survey, draft_plan(survey, {})), samples, Progress(False))


def assert_exact(model, x, least=90):
    graph, expected = planner_of(model, x[:16]).graph, np.asarray(model(x[16:]))
    floors = dict.fromkeys((node for node in graph.nodes if node.kind == "norm"), 0.1)
    for style in (lowering.Style(), EVERY_FORM):
        found = results(lowering.lowered(graph, style, floors), {"x": x[16:]})["y"]
        assert snr(expected, np.reshape(found, expected.shape)) > least


def tensor_types(result):
    file = read_model((result.bundle / "model.tflite").read_bytes(), "")
    return {value.dtype for operator in file.operators() for value in operator.outputs}


@pytest.mark.parametrize("name", MODELS)
def test_no_rewrite_changes_the_function(name):
    assert_exact(*MODELS[name](), least=50)  # the cubic GELU and ELU are approximations


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_step_is_read_rightly(name):
    model, x = built(normal(24, 6, 5), lambda x: STEPS[name](layers.Dense(8)(x)))
    assert_exact(
        model,
        x,
        least=50 if name in ("gelu", "tanh gelu", "selu", "softplus", "mish", "no last norm") else 90,
    )


def test_a_class_token_leaves_the_last_block_one_query_and_norms_no_mean():
    nodes = planner_of(*MODELS["vit"]()).graph.nodes
    assert [node.shape[1] for node in nodes if node.kind == "attention"] == [17, 1]
    assert [node.option[1] for node in nodes if node.kind == "norm"] == [False] * 5


@pytest.mark.parametrize(
    ("name", "format"),
    [
        pytest.param(
            name, format, marks=() if (name, format) == ("raw_readings", "tflite") else pytest.mark.slow
        )
        for name in MODELS
        for format in ("tflite", "onnx")
    ],
)
def test_whole_models_match_keras_on_new_samples(export, name, format):
    model, x = MODELS[name]()
    result, expected = export(model, format=format, calibration=x[:44], **INTEGER), np.asarray(model(x[44:]))
    for runtime in ("ai-edge-litert", "tflite-micro") if format == "tflite" else (None,):
        found = attn_runtime.load(result.bundle, runtime=runtime).run(x[44:])["y"]
        assert snr(expected - expected.mean(0), found - expected.mean(0)) > 20
    if format == "tflite":
        assert tensor_types(result) <= {"int8", "int16", "int32"}
        assert result.models[0].firmware.npu_left.keys() <= {"GATHER"}


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 16])
def test_one_width_can_be_forced(export, bits):
    model, x = built(normal(40, 6, 5), lambda x: layers.Dense(3)(block(layers.Dense(16)(x))))
    result = export(model, calibration=x, activations=bits, **INTEGER)
    assert tensor_types(result) == {f"int{bits}"}
    assert result.parity.worst_snr_db > {8: 25, 16: 40}[bits]


@pytest.mark.slow
def test_inputs_beyond_the_room_are_refused_channel_by_channel(export):
    model, x = MODELS["raw_readings"]()
    result, mean = export(model, calibration=x, **INTEGER), x.mean((0, 1))
    loaded, room = attn_runtime.load(result.bundle), result.models[0].room
    louder = mean + room * (x[:16] - mean)
    expected = np.asarray(model(louder))
    assert room >= 1.5
    assert snr(expected - 350, loaded.run(louder)["y"] - 350) > 20
    # 60 is well inside the input's own grid, which reaches past 350.
    with pytest.raises(AttnError, match="has 60 in channel 1; this integer-only model covers"):
        loaded.run(np.where([False, True, False], np.float32(60), x[:1]))


@pytest.mark.slow
def test_a_failure_names_the_noisiest_tensor(export):
    x = normal(40, 6, 2) * np.float32([1, 1e-3]) + np.float32([3000, 0])
    model, _ = built(x, lambda given: layers.Dense(4)(normalised(given, x)))
    with pytest.raises(ParityError, match="Most of the error is from 'x'"):
        export(model, calibration=x, **INTEGER)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: layers.Lambda(keras.ops.sin, name="culprit"), "uses Sin"),
        (lambda: layers.Lambda(lambda x: 1 / x, name="culprit"), "divides by values that can be negative"),
        pytest.param(lambda: layers.GRU(4, name="culprit"), "cannot be integer-only", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_integer_is_refused_by_its_layer(export, layer, cause):
    model, x = built(normal(12, 6, 5), lambda x: layers.Dense(2)(layer()(layers.Dense(4)(x))))
    with pytest.raises(AttnError, match=f"layer 'culprit.*{cause}"):
        export(model, calibration=x, **INTEGER)


def test_a_single_layer_has_int8_input_and_output(export, format):
    weights, x = random_weights(gain=1), normal(2, 10, 64)
    result = export(weights, format=format, calibration=normal(32, 10, 64, seed=4), **INTEGER)
    file = read_model((result.bundle / f"model.{format}").read_bytes(), "")
    assert [(one.name, one.dtype) for one in (*file.inputs, *file.outputs)] == [
        ("x", "int8"),
        ("output", "int8"),
    ]
    model = attn_runtime.load(result.bundle)
    assert snr(attention(weights, 4, x)["output"], model.run(x)["output"]) > 22
    for factor in (10, 0.003):
        with pytest.raises(AttnError, match=r"this integer-only model covers .* in steps of"):
            model.run(x * [[[1]], [[factor]]])


def test_samples_are_kept_in_flat_memory_with_the_extremes():
    model, x = built(normal(2000, 2, 3), layers.Dense(2))
    x[1234, 1, 2] = 50
    samples = Samples(open_source(model, Options(), None).signature, np.random.default_rng(0))
    samples.add({"x": row[None]} for row in x)
    assert (len(samples.kept["x"]), samples.extremes["x"].max(), samples.spread("x")[2][2]) == (512, 50, 50)


def test_litert_does_not_overwrite_a_tensor_through_its_reshape():
    from ai_edge_litert.interpreter import Interpreter

    def node(kind, *inputs, shape=(1, 8)):
        return Node(kind, inputs, shape, grid=Grid(1.0, 0, 16))

    x = node("input")
    doubled = node("add", x, x)
    shared = node("add", doubled, x)  # in the memory of `doubled`
    first = node("add", node("reshape", shared, shape=(1, 1, 8)), x, shape=(1, 1, 8))
    graph = IntegerGraph({"x": x}, {"y": node("sub", first, shared, shape=(1, 1, 8))})
    content = tflite_integer.write(graph, Signature((), (), 1))
    values = np.arange(8, dtype=np.int16)[None]
    assert (Interpreter(model_content=content).get_signature_runner()(x=values)["y"] == values).all()


@pytest.mark.slow
def test_data_without_padding_still_covers_short_texts(deploy):
    model, ids = MODELS["padded_text"]()
    loaded = deploy(
        model, calibration=np.random.default_rng(1).integers(1, 80, (60, 12), np.int32), **INTEGER
    )
    short = ids[:24] * (np.arange(12) < np.arange(1, 25)[:, None] // 2 + 1).astype(np.int32)
    assert min(map(snr, np.asarray(model(short)), loaded.run(short)["y"], strict=True)) > 20


@pytest.mark.slow
def test_a_shifted_or_flat_sequence_is_right_or_refused(deploy):
    given, x = keras.Input((24, 4)), normal(100, 24, 4)
    pooled = layers.GlobalAveragePooling1D()(block(layers.Dense(16)(given), "relu", is_pre_norm=False))
    model = keras.Model(given, layers.Dense(3, name="y")(pooled))
    loaded, usual, refused = deploy(model, calibration=x, **INTEGER), np.std(model(x), 0).mean(), 0
    for sample in (x[:1] + 0.2, x[:1] + 2, x[:1] - 1, 0 * x[:1], 0 * x[:1] + x.max(), x[:1] / 20):
        try:
            assert np.abs(loaded.run(sample)["y"] - model(sample)).max() < usual / 2
        except AttnError:
            refused += 1
    assert 0 < refused < 6


@pytest.mark.slow
def test_16_bits_are_kept_from_tflite_runtime_even_where_they_would_load(export):
    model, x = MODELS["convolutions"]()
    assert export(model, calibration=x, activations=16, **INTEGER).models[0].runtimes == ("ai-edge-litert",)
