"""The score on labelled data is what Keras's own `predict` and the bundle's `run` give."""

import csv
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from scipy import stats

import attn_export
import attn_runtime
from attn_export import AttnError
from attn_export.data.dataset import open_data
from attn_export.options import Options
from attn_export.progress import Progress
from attn_export.sites.survey import take_survey
from attn_export.sources.loader import open_source
from attn_export.validation.score import score_text
from attn_export.validation.spool import Validation
from tests.checkpoints import checkpoint
from tests.conftest import assert_refused, cli, contents
from tests.reference import normal

X = normal(300, 6, 16)
WORDS = [f"w{number}" for number in range(40)]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 2 + seed % 7)) for seed in range(30)]


def network(width=4, activation=None, loss=None, pooled=True):
    keras.utils.set_random_seed(0)
    x = keras.Input((6, 16), name="readings")
    y = layers.Dense(64, "relu")(layers.Dense(64, "relu")(layers.Dense(64)(x)))
    y = layers.GlobalAveragePooling1D()(y) if pooled else y
    model = keras.Model(x, layers.Dense(width, activation, name="out")(y))
    if loss:
        model.compile(loss=loss)
    return model


def reviews():
    vectorizer = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=8)
    steps = [vectorizer, layers.Embedding(50, 8), layers.GlobalMaxPooling1D(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((1,), dtype="string"), *steps])


class Noisy:
    """Stands in for a model file: the original, with an error that changes some answers."""

    def __init__(self, original, noise):
        self.original, self.noise = original, noise

    def run(self, given):
        return {name: y + self.noise * np.sin(1e3 * y) for name, y in self.original.expected(given).items()}


@pytest.fixture
def score_of(tmp_path):
    def score_of(source, data, noise=0.0, column=None, label_column=None, **options):
        original = take_survey(open_source(source, Options(**options), None)).original
        with (tmp_path / "spool").open("w+b") as file:
            validation = Validation(file, original, open_data(data, column), label_column, Progress())
            return validation.score(Noisy(original, noise))

    return score_of


def test_accuracy_changes_and_chance(score_of):
    model, labels = network(), np.random.default_rng(0).integers(0, 4, len(X))
    y = model.predict(X, verbose=0)
    before, after = y.argmax(-1), (y + 0.05 * np.sin(1e3 * y)).argmax(-1)
    labels[::2] = before[::2]
    score = score_of(model, (X, labels), 0.05)
    assert (score.metric, score.count, score.changed) == ("accuracy", 300, (before != after).sum())
    assert (score.original, score.exported) == ((before == labels).mean(), (after == labels).mean())
    lost, gained = (((a == labels) & (b != labels)).sum() for a, b in ((before, after), (after, before)))
    assert score.p_value == pytest.approx(min(2 * stats.binom.cdf(min(lost, gained), lost + gained, 0.5), 1))
    assert [(one.sample - 1, int(one.exported)) for one in score.changes] == [
        (at, after[at]) for at in np.flatnonzero(before != after)
    ]
    for one in score.classes:
        own = labels == int(one.label)
        assert (one.count, one.exported) == (own.sum(), (after == labels)[own].sum())
    assert score.changed > 5 and f"on 300 samples; {score.changed} answers changed" in score_text(score)


def test_a_regression_has_its_absolute_error(score_of):
    model, targets = network(2, loss="mse"), (normal(300, 2) > 0).astype(np.float32)
    y = model.predict(X, verbose=0)
    before, after = (np.abs(one - targets).mean(1) for one in (y, y + 0.05 * np.sin(1e3 * y)))
    score = score_of(model, (X, targets), 0.05)
    assert score.metric == "mean absolute error"
    assert (score.original, score.exported) == pytest.approx((before.mean(), after.mean()), rel=1e-3)
    assert score.p_value == pytest.approx(stats.ttest_rel(before, after).pvalue, abs=0.02)


def _saved(path, **arrays):
    np.savez(path, **arrays)
    return path


FORMS = {
    "npz": lambda folder, y: _saved(folder / "v.npz", x=X, y=y),
    "npz by name": lambda folder, y: _saved(folder / "v.npz", readings=X, out=y[:, None]),
    "one-hot": lambda folder, y: (X, np.eye(4)[y]),
    "dicts": lambda folder, y: ({"readings": X}, {"out": list(y)}),
    "lists": lambda folder, y: (list(X), y.tolist()),
    "generator": lambda folder, y: zip(X, y, strict=True),
    "tf.data": lambda folder, y: tf.data.Dataset.from_tensor_slices((X, y)).shuffle(300).batch(23),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_arrays(score_of, tmp_path, form):
    model, labels = network(), np.random.default_rng(0).integers(0, 4, len(X))
    score = score_of(model, FORMS[form](tmp_path, labels))
    assert (score.count, score.original) == (300, (model.predict(X, verbose=0).argmax(-1) == labels).mean())


@pytest.mark.parametrize(
    ("width", "activation", "boundary"), [(1, None, 0), (1, "sigmoid", 0.5), (3, "sigmoid", 0.5)]
)
def test_yes_or_no(score_of, width, activation, boundary):
    model, labels = network(width, activation), normal(300, width, seed=3) > 0
    assert (
        score_of(model, (X, labels)).original == ((model.predict(X, verbose=0) > boundary) == labels).mean()
    )


def test_a_label_for_each_position_may_be_left_out(score_of):
    model, labels = network(pooled=False), np.random.default_rng(0).integers(-1, 4, (300, 6))
    right = model.predict(X, verbose=0).argmax(-1) == labels
    assert score_of(model, (X, labels)).original == right[labels >= 0].mean()


@pytest.mark.parametrize(
    "loss", ["mae", keras.losses.BinaryCrossentropy(from_logits=True)], ids=["mae", "binary"]
)
def test_positions_that_keras_masks_do_not_count(score_of, loss):
    x, labels = X * (np.arange(6) < 4)[:, None], (normal(300, 6, 1) > 0).astype(np.float32)
    model = keras.Sequential([keras.Input((6, 16)), layers.Masking(), layers.Dense(1)])
    model.compile(loss=loss)
    y, real = model.predict(x, verbose=0)[:, :4], labels[:, :4]
    expected = np.abs(y - real).mean() if loss == "mae" else ((y > 0) == real).mean()
    assert score_of(model, (x, labels)).original == pytest.approx(expected)


def test_the_loss_says_what_an_output_is(score_of):
    a, b = keras.Input((6, 16), name="a"), keras.Input((16,), name="b")
    y = layers.GlobalAveragePooling1D()(a) - b
    model = keras.Model([a, b], [layers.Dense(3, name="kind")(y), layers.Dense(1, name="size")(y)])
    losses, given = [keras.losses.CategoricalCrossentropy(from_logits=True), "mse"], [X, X[:, 0]]
    kinds, flags = model.predict(given, verbose=0)[0].argmax(-1), np.arange(300) % 2
    for loss in (losses, dict(zip(("kind", "size"), losses, strict=True))):
        model.compile(loss=loss)
        assert score_of(model, (given, {"size": flags})).metric == "mean absolute error"
        smoothed = tf.data.Dataset.from_tensor_slices((tuple(given), {"kind": 0.1 + 0.7 * np.eye(3)[kinds]}))
        assert score_of(model, smoothed.batch(50)).original == 1


def test_classes_whose_names_are_numbers(score_of):
    model = network(3, "softmax")
    labels = model.predict(X, verbose=0).argmax(-1) + 1
    assert score_of(model, (X, labels), labels=["1", "2", "3"]).original == 1
    with pytest.raises(AttnError, match="a label is 0; expected one of 1, 2, 3"):
        score_of(model, (X, 0 * labels), labels=["1", "2", "3"])


@pytest.mark.parametrize("form", ["csv", "numbers", "jsonl", "lists", "pairs", "dict"])
def test_each_form_of_texts(score_of, tmp_path, form):
    model, names, numbers = reviews(), ["bad", "fair", "good"], [seed % 3 for seed in range(30)]
    answers = [int(model(tf.constant([[text]])).numpy().argmax()) for text in TEXTS]
    labels, options = [names[one] for one in numbers], {}
    if form in ("csv", "numbers"):
        data, options = tmp_path / "v.csv", {"column": "Comment", "label_column": "stars"}
        with data.open("w", newline="") as file:
            rows = zip(range(30), labels if form == "csv" else numbers, TEXTS, strict=True)
            csv.writer(file).writerows(
                [("id", "Stars", "comment"), (99, "bad", ""), (98, "bad", "?!"), *rows]
            )
    elif form == "jsonl":
        data = tmp_path / "v.jsonl"
        data.write_text(
            "\n".join(json.dumps({"text": a, "label": b}) for a, b in zip(TEXTS, numbers, strict=True))
        )
    else:
        forms = {"lists": (TEXTS, labels), "pairs": zip(TEXTS, labels, strict=True)}
        data = forms.get(form, {"text": TEXTS, "label": numbers})
    score = score_of(model, data, labels=names, **options)
    assert (score.count, score.original) == (30, np.equal(answers, numbers).mean())


def test_a_folder_for_each_class(score_of, tmp_path):
    pictures, names = (
        np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8),
        ["cat", "dog", "fox"],
    )
    for number, picture in enumerate(pictures):
        (tmp_path / "v" / names[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / "v" / names[number % 3] / f"{number}.png")
    steps = [layers.Rescaling(1 / 128, -1), layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 3)), *steps])
    answers, labels = model.predict(pictures, verbose=0).argmax(-1), np.arange(12) % 3
    score = score_of(model, tmp_path / "v", 0.5)
    assert score.original == (answers == labels).mean() and score.changes[0].file.endswith(".png")
    assert score_of(model, tmp_path / "v", labels=names[::-1]).original == (answers == 2 - labels).mean()
    with pytest.raises(AttnError, match=r"fox.*png, a label is 'fox'; expected one of cat, dog, owl"):
        score_of(model, tmp_path / "v", labels=["cat", "dog", "owl"])


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (X, "has no labels"),
        ((X, np.zeros(299)), "299 labels for 300 samples"),
        ((list(X), [0] * 301), "301 labels for 300 samples"),
        ((X, np.arange(300) // 70), "at sample 281, a label is 4; expected a class from 0 to 3"),
        ((X, np.full(300, 0.5)), "a label is 0.5"),
        ((X, np.full(300, np.nan)), "NaN"),
        ((X, np.zeros((300, 5))), r"has shape \[5\]"),
        ((X, np.ones((300, 4))), "not one-hot"),
        ((X, np.zeros(300), np.ones(300)), "sample weights"),
        ({"X": X, "Y": np.zeros(300)}, "expected the labels as `y`"),
        ((X, ["cat"] * 300), "'cat'.*--labels"),
        ((X, {"other": np.zeros(300)}), r"outputs \['out'\]"),
        ((X, {}), r"outputs \['out'\]"),
        ((list(X), {}), r"outputs \['out'\]"),
    ],
)
def test_labels_that_do_not_fit(score_of, data, phrase):
    with pytest.raises(AttnError, match=phrase):
        score_of(network(activation="softmax"), data)


@pytest.mark.slow
def test_max_drop_widens_until_it_is_met_or_fails(export, format, tmp_path):
    model, options = (
        network(loss="mse"),
        {"format": format, "precision": "int4", "calibration": normal(99, 6, 16, seed=5)},
    )
    y = model.predict(X, verbose=0)
    options["validation"] = zip(
        X, y + 0.1 * y.std() * normal(300, 4), strict=True
    )  # it can be read only once
    data = options["validation"] = list(options["validation"])
    plain = export(model, **options)
    held = export(model, **options | {"validation": iter(data), "max_drop": plain.score.drop / 4})
    assert plain.score.drop > 0 and held.score.drop <= plain.score.drop / 4
    assert set(plain.models[0].sites.values()) == {"int4"} < set(held.models[0].sites.values()) | {"int4"}
    errors = np.abs(attn_runtime.load(held.bundle).run(X)["out"] - [target for _, target in data])
    assert held.score.exported == pytest.approx(errors.mean(), rel=1e-4)
    with pytest.raises(attn_export.ParityError, match=r"error grows by.*raise --max-drop") as caught:
        export(model, **options | {"validation": (X, y), "max_drop": 1, "out": tmp_path / "none"})
    assert caught.value.exit_status == 1 and not (tmp_path / "none").exists()


@pytest.mark.slow
def test_an_integer_only_file_counts_what_it_refuses(export):
    model, x = network(), np.concatenate([X[:50], 1e3 * X[:2]])
    labels = model.predict(x, verbose=0).argmax(-1)
    result = export(model, precision="integer-only", calibration=X[45:], validation=(x, labels))
    answers = attn_runtime.load(result.bundle).run(x[:50])["out"].argmax(-1)
    assert (result.score.exported, result.score.refused) == ((answers == labels[:50]).mean(), 2)
    assert any("5 validation sample(s) are calibration data" in note for note in result.notes)


@pytest.mark.slow
def test_a_checkpoint(export, tmp_path):
    texts = [
        " ".join(np.random.default_rng(seed).choice(["a", "cat", "sat", "the"], 4)) for seed in range(20)
    ]
    source = checkpoint(tmp_path, "bert-labels")
    model = attn_runtime.load(export(source).bundle)
    labels = [name for name, _ in model.classify(texts)]
    labels[:5] = [next(one for one in model.task.labels if one != name) for name in labels[:5]]
    result = export(source, precision="int8", validation=(texts, labels), timing=True)
    assert result.score.original == 0.75 and result.footprint.ms and result.float_footprint.ms


@pytest.mark.slow
def test_the_commands(tmp_path):
    model = network(activation="softmax")
    model.save(tmp_path / "m.keras")
    np.savez(tmp_path / "v.npz", x=X, y=model.predict(X, verbose=0).argmax(-1))
    words = "tflite", tmp_path / "m.keras", "--int4", "--out", tmp_path / "b"
    assert_refused(cli(*words, "--max-drop", 1), "--validation")
    summary = cli(*words, "--validation", tmp_path / "v.npz").stdout
    (line,) = (line.strip() for line in summary.splitlines() if "accuracy 100.0% ->" in line)
    assert "This file:" in summary and "In float32:" in summary
    plain = attn_export.export(tmp_path / "m.keras", precision="int4", out=tmp_path / "plain")
    assert contents(plain.bundle) == contents(tmp_path / "b")

    checked = attn_export.check_data(plain.bundle, tmp_path / "v.npz")
    assert score_text(checked.score) == line and checked.score.changed
    assert 'id="score"' not in attn_export.write_report(plain.bundle).read_text()
    page = attn_export.write_report(plain.bundle, validation=tmp_path / "v.npz").read_text()
    assert f"<tr><td>{checked.score.changes[0].sample}<td>" in page and 'id="classes"' in page
    np.savez(tmp_path / "bad.npz", x=X, y=np.full(300, 7))
    with pytest.raises(AttnError, match="a label is 7"):
        attn_export.check_data(plain.bundle, tmp_path / "bad.npz")
    assert "not scored" in attn_export.check_data(plain.bundle, (X, np.full(300, 7))).samples_origin
