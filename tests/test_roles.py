"""What a Keras model's tensors mean follows from its operations, whatever they are called."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import attn_runtime
from attn_export.data.dataset import open_data
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.bundle.signature import Role
from attn_runtime.tasks import labels
from tests.reference import normal, snr


def attend(x, **settings):
    return layers.MultiHeadAttention(2, 8)(x, x, **settings)


def by_hand(x, penalty):
    return ops.matmul(ops.softmax(ops.matmul(layers.Dense(16)(x), ops.swapaxes(x, 1, 2)) + penalty), x)


def pooled(x, flags):
    return ops.sum(x * flags[..., None], 1) / ops.sum(flags, 1, keepdims=True)


def joined(x, flags):
    return layers.Dense(16)(ops.concatenate([x, ops.cast(flags, "float32")[..., None]], -1))


MASKS = {
    "stock attention": ("int32", lambda x, m: attend(x, attention_mask=m[:, None])),
    "then a plain mean": ("float32", lambda x, m: ops.mean(attend(x, attention_mask=m[:, None]), 1)),
    "a penalty": ("float32", lambda x, m: ops.mean(by_hand(x, (1 - m[:, None]) * -1e9), 1)),
    "a weighted mean": ("float32", lambda x, m: layers.Dense(3)(pooled(x, m))),
    "a maximum": ("float32", lambda x, m: ops.max(x + (m[..., None] - 1) * 1e9, 1)),
    "a recurrent layer": ("bool", lambda x, m: layers.GRU(4)(x, mask=m)),
    "causal": ("bool", lambda x, m: attend(x, attention_mask=m[:, None], use_causal_mask=True)),
}
NO_MASKS = {
    "a reading": ("float32", lambda x, m: attend(joined(x, m), use_causal_mask=True)),
    "a flag": ("bool", lambda x, m: attend(joined(x, m), use_causal_mask=True)),
    "1 hides": ("float32", lambda x, m: by_hand(x, m[:, None] * -1e9)),
    "a bias of the scores": ("float32", lambda x, m: by_hand(x, m[:, None])),
    "readings whose zeros are masked": (
        "float32",
        lambda x, m: attend(layers.Dense(16)(layers.Masking()(m[..., None]))) * ops.mean(x, 1, keepdims=True),
    ),
}


@pytest.mark.parametrize("use", [*MASKS, *NO_MASKS])
def test_a_mask_is_known_by_what_it_does(use):
    dtype, body = (MASKS | NO_MASKS)[use]
    x = keras.Input((6, 16), name="x")
    second = keras.Input((6,), dtype=dtype, name="valid" if use in MASKS else "mask")
    model = keras.Model([x, second], layers.Dense(2)(body(x, second)))
    roles = [spec.role for spec in open_source(model, Options(), None).signature.inputs]
    assert roles == [Role.VALUES, Role.MASK if use in MASKS else Role.VALUES]


def test_readings_that_are_called_masked_keep_their_accuracy(deploy):
    keras.utils.set_random_seed(0)
    given = keras.Input((6, 16), name="masked_readings")
    first = layers.Dense(64)
    model = keras.Model(given, layers.Dense(4, name="y")(attend(first(given))))
    first.kernel.assign(first.kernel * np.float32([1e-3, *[1] * 15])[:, None])  # as training would leave it
    x = normal(4, 6, 16) + 1013 * np.eye(16, dtype=np.float32)[0]
    assert snr(model(x), deploy(model, precision="int8").run(x)["y"]) > 30


@pytest.mark.parametrize(
    ("body", "most", "is_optional"),
    [
        (pooled, 1, True),
        (pooled, 50, False),  # a mean by weights
        (lambda x, quantity: ops.sum(x * quantity[..., None], 1), 1, False),
    ],
)
def test_a_quantity_is_not_filled_with_ones(body, most, is_optional):
    given = {"x": keras.Input((None, 16)), "second": keras.Input((None,))}
    data = open_data({"x": normal(4, 6, 16), "second": np.full((4, 6), most, np.float32)})
    original = open_source(
        keras.Model(given, layers.Dense(2)(body(given["x"], given["second"]))), Options(), data
    )
    assert original.signature.pads
    assert (original.signature.mask == "second") == is_optional == ("is a mask" in "".join(original.notes))


@pytest.mark.parametrize(
    ("units", "loss", "suffix", "scoring"),
    [
        (1, "mse", "keras", "none"),
        (1, keras.losses.Huber(), "h5", "none"),
        (2, keras.losses.mean_absolute_error, "keras", "none"),
        (2, keras.losses.BinaryCrossentropy(from_logits=True), "keras", "sigmoid"),
        (2, keras.losses.CategoricalCrossentropy(from_logits=True), "h5", "softmax"),
    ],
)
def test_the_loss_tells_a_regression_and_independent_labels(units, loss, suffix, scoring, tmp_path):
    model = keras.Sequential([keras.Input((8,)), layers.Dense(units)])
    model.compile("sgd", loss)
    model.save(tmp_path / f"model.{suffix}")
    for source in (model, tmp_path / f"model.{suffix}"):
        assert open_source(source, Options(labels=["a", "b"][:units]), None).task.scoring == scoring


def test_a_certain_sigmoid_shows_its_true_error(export, format):
    keras.utils.set_random_seed(0)
    head, x = layers.Dense(1, "sigmoid"), normal(400, 64)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64), head])
    head.kernel.assign(20 * head.kernel)
    logits = np.asarray(model.layers[0](x) @ head.kernel)[:, 0]
    result = export(
        model, format=format, precision="int8", calibration=x[np.abs(logits) > 20], labels=["no", "yes"]
    )
    assert 30 < result.parity.worst_snr_db < 55
    assert (result.parity.task["top1_agreement"], result.parity.decisions) == (1, result.parity.samples)
    clear = x[np.abs(logits) > 2], logits[np.abs(logits) > 2]
    answers = attn_runtime.load(result.bundle).classify(clear[0])
    assert [label for label, _ in answers] == np.where(clear[1] > 0, "yes", "no").tolist()


def sigmoid(x):
    return layers.Dense(1, "sigmoid")(x)


@pytest.mark.parametrize(
    ("head", "scoring"),
    [
        (layers.Dense(1), "sigmoid"),
        (layers.Dense(1, "tanh"), "sigmoid"),
        (layers.Dense(2, "log_softmax"), "softmax"),
        (layers.Dense(1, "hard_sigmoid"), "none"),
        (lambda x: 1 - sigmoid(x), "none"),
        (lambda x: layers.Average()([sigmoid(x), sigmoid(x), sigmoid(x)]), "none"),
        (lambda x: 0.3 * layers.Dense(2, "softmax")(x) + 0.7 * layers.Dense(2, "softmax")(x), "none"),
        (layers.Dense(1, "relu"), None),
        (lambda x: 5 * sigmoid(x), None),
    ],
)
def test_texts_and_arrays_are_scored_by_one_rule(head, scoring):
    text, arrays = keras.Input((), dtype="string"), keras.Input((8,))
    ids = layers.TextVectorization(vocabulary=["good", "bad"], output_sequence_length=4)(text)
    of_text = keras.Model(text, head(ops.mean(layers.Embedding(4, 8)(ids), 1)))
    task = open_source(of_text, Options(), None).task
    if scoring is None:
        assert labels.best(task, np.array([[4.5]])) == [("0", 4.5)]
        with pytest.raises(AttnError, match="neither a logit nor a probability"):
            open_source(of_text, Options(labels=["no", "yes"]), None)
        return
    assert (task.scoring, task.labels) == (scoring, ("0", "1"))
    named = open_source(keras.Model(arrays, head(arrays)), Options(labels=["no", "yes"]), None).task
    assert named.scoring == scoring
    if scoring == "sigmoid":
        answers = labels.best(task, np.log([[3], [1 / 4]]))
        assert answers == [("1", pytest.approx(0.75)), ("0", pytest.approx(0.8))]
