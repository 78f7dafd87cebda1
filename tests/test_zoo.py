"""Varied whole models through both formats, against `predict` on data that the export never saw."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

import attn_runtime
from attn_export import ParityError
from attn_export.boards.guest import check_emulated
from tests import zoo
from tests.conftest import cli
from tests.test_pi import RUNTIMES, assert_passes
from tests.zoo.parts import outputs_of, worst_sample
from tests.zoo.steps import JUMPING, SMOOTH, STEPS, around_attention, side_by_side

SEEDS, STEPS_AT_ONCE = 14, 16
GROUPS = [list(STEPS)[start : start + STEPS_AT_ONCE] for start in range(0, len(STEPS), STEPS_AT_ONCE)]
LEAST_DB = {"float32": 80, "int8": 25}  # the gate's thresholds, here for the worst sample


@pytest.fixture
def matches(deploy, format):
    def matches(entry, precision):
        options = {"calibration": entry.samples(32, seed=0), **entry.options}
        deployed, x = deploy(entry.model, format=format, precision=precision, **options), entry.samples(32, 1)
        assert worst_sample(entry.predict(x), outputs_of(deployed, x)) > LEAST_DB[precision]

    return matches


@pytest.mark.zoo
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_tutorial_model(matches, name):
    matches(zoo.build(name), "int8")


@pytest.mark.zoo
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}-to-{names[-1]}")
def test_every_step(matches, names):
    try:
        keras.ops.conv(tf.ones((1, 1, 2, 2)), tf.ones((1, 1, 1, 1)), data_format="channels_first")
    except tf.errors.UnimplementedError:  # on CPUs where TensorFlow leaves oneDNN off
        names = [name for name in names if name != "channels_first"]
    matches(side_by_side(names), "float32")


@pytest.mark.zoo
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layers_around_attention(matches, seed):
    random = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    before, after = (list(random.choice(list(SMOOTH), random.integers(1, 4))) for _ in range(2))
    if seed % 2:  # on the input itself, where no rounding comes before it
        before.insert(0, random.choice(list(JUMPING)))
    entry = around_attention(before, after, use_causal_mask=seed % 3 == 0)
    entry.options["batch"] = int(random.choice([1, 1, 3]))
    (answers,) = entry.predict(entry.samples(8, seed=0))
    is_dead = (answers == answers[0]).all()
    with pytest.raises(ParityError, match="one result for every sample") if is_dead else nullcontext():
        matches(entry, "float32")


@pytest.mark.zoo
def test_many_axes_beside_a_loop_and_nan_beside_a_choice(matches):
    matches(
        side_by_side(["five_axes", "six_axes", "eight_axes", "simple_rnn", "guarded_logarithm"]), "float32"
    )


@pytest.mark.zoo
def test_a_keras_hub_file_in_a_new_process(tmp_path):
    entry = zoo.build("hub_bert_classifier")
    entry.model.save(tmp_path / "m.keras")
    process = cli("tflite", tmp_path / "m.keras", "--seq-len", 12, "--out", tmp_path / "bundle")
    assert process.returncode == 0, process.stderr
    x = entry.samples(4, seed=1)
    assert worst_sample(entry.predict(x), outputs_of(attn_runtime.load(tmp_path / "bundle"), x)) > 80


@pytest.mark.slow
def test_the_habits_that_tutorials_teach(matches):
    names = ["augmentation", "normalization", "positions", "grouped_convolution", "patches", "argmax", "stft"]
    matches(side_by_side([*names, "one_channel", "captured_table"]), "float32")


MORE_SPELLED = ["erf", "trigonometry", "hyperbolic", "fft2", "long_spectrum", "six_axes", "resize_bicubic"]
ON_ARM = {
    "decompositions": lambda: side_by_side(
        [*JUMPING, *MORE_SPELLED, "grouped_convolution", "overlapping_patches", "lstm"]
    ),
    **{
        name: lambda name=name: zoo.build(name)
        for name in (
            *("mobile_vit", "segmenter", "keywords_from_a_mel_spectrogram", "reviews_from_raw_text"),
            *("translator_with_two_lengths", "lstm_forecaster", "hub_llama"),
        )
    },
}


@pytest.mark.pi
@pytest.mark.parametrize("kind", ON_ARM)
def test_on_emulated_arm(export, format, kind):
    entry = ON_ARM[kind]()
    precision = "float32" if kind == "decompositions" else "int8"
    result = export(entry.model, format=format, precision=precision, calibration=entry.samples(32, seed=0))
    board = ("pi4", "pi5")[list(ON_ARM).index(kind) % 2]
    assert_passes(check_emulated(result.bundle, board, "bookworm", None, None), RUNTIMES[format])
