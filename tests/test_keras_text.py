"""Models that start with TextVectorization. Keras's own layer and `predict` are the judges."""

import json
import re
import string

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import attn_export
import attn_runtime
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.tasks.vectorizer import Vectorizer
from tests.conftest import OLD_PYTHON, run

WORDS = [
    "The",
    "film",
    "FILM",
    "isn't",
    "good,",
    "bad.",
    "Café",
    "CAFÉ",
    "<br />",
    "<b>",
    "10/10",
    "¿qué?",
    "ΟΔΟΣ",
]
MARKS = [*string.punctuation, *string.whitespace, "\u00a0", "\x1f", "\x85", "[UNK]", "ß", "😀", "٣", "a", "7"]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 2 + seed % 19)) for seed in range(40)]
replace = tf.strings.regex_replace


def reviews(text):
    return replace(replace(tf.strings.lower(text), "<br />", " "), f"[{re.escape(string.punctuation)}]", "")


def translation(text):
    text = replace(replace(tf.strings.lower(text, "utf-8"), "[^ a-zé.?!,¿]", ""), "[.?!,¿]", r" \0 ")
    return tf.strings.join(["[START]", tf.strings.strip(text), "[END]"], separator=" ")


def corners(text):
    text = replace(replace(text, r"(\d+)/(\d)|<.*?>|\s$", r"\2\\\1"), r"[[:punct:]\x{e9}]*", "-")
    return replace(tf.strings.upper(text), r"\b\w\S", "x", replace_global=False) + "!"


def classifier(*, mask=True, head=(3, "softmax"), before=lambda text: text, **settings):
    keras.utils.set_random_seed(0)
    vectorizer, text = layers.TextVectorization(name="words", **settings), keras.Input((1,), dtype="string")
    vectorizer.adapt(TEXTS)
    x = layers.Embedding(vectorizer.vocabulary_size(), 16, "normal", mask_zero=mask)(vectorizer(before(text)))
    x = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 8)(x, x))
    return keras.Model(text, layers.Dense(*head, kernel_initializer=keras.initializers.RandomNormal(0, 9))(x))


def opened(model, **options):
    return open_source(model, Options(**options), None)


def predicted(model, texts):
    return model.predict(tf.constant(texts)[:, None], verbose=0)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"standardize": None, "ngrams": 2, "output_sequence_length": 5},
        {"standardize": "lower", "split": "character", "ngrams": (3, 1)},
        {"standardize": "strip_punctuation", "max_tokens": 6},
        *({"standardize": one, "split": "character"} for one in (reviews, translation, corners)),
    ],
)
def test_the_ids_are_kerass(config):
    model = classifier(**config)
    layer, vectorizer = model.get_layer("words"), Vectorizer(opened(model, seq_len=5).tokenizer)

    @settings(max_examples=6)
    @given(st.lists(st.lists(st.sampled_from([*WORDS, *MARKS, *" " * 9])).map("".join), min_size=20))
    def check(texts):
        expected = [np.trim_zeros(row, "b").tolist() for row in layer(tf.constant(texts)).numpy()]
        assert list(map(vectorizer.ids, texts)) == expected

    check()


@pytest.mark.parametrize("format", ["tflite", pytest.param("onnx", marks=pytest.mark.zoo)])
def test_text_in_and_label_out(export, tmp_path, format):
    model = classifier(output_sequence_length=18, standardize=reviews)
    model.save(tmp_path / "m.keras")
    (tmp_path / "lines.txt").write_text("\n".join([*TEXTS[10:], "?!"]))
    options = {"calibration": tmp_path / "lines.txt", "custom_objects": {"reviews": reviews}}
    bundle = export(tmp_path / "m.keras", format=format, **options).bundle
    deployed, texts = attn_runtime.load(bundle), [*TEXTS[:10], "good " * 40 + "bad"]
    assert (deployed.signature.lengths, deployed.signature.pads) == ((16, 18), True)
    labels, scores = zip(*deployed.classify(texts), strict=True)
    expected = predicted(model, texts)
    assert labels == tuple(map(str, expected.argmax(1))) and len(set(labels)) > 1
    np.testing.assert_allclose(scores, expected.max(1), atol=1e-5)
    assert attn_export.check_data(bundle, TEXTS[:4], custom_objects={"reviews": reviews}).parity.passed
    if OLD_PYTHON.exists():  # it has neither TensorFlow nor Keras
        code = "import sys, json, attn_runtime; model = attn_runtime.load(sys.argv[1]); "
        code += "print(json.dumps(model.classify(sys.argv[2:])))"
        process = run(OLD_PYTHON, "-c", code, bundle, *texts, env={"PYTHONPATH": str(bundle / "check.pyz")})
        assert tuple(label for label, _ in json.loads(process.stdout)) == labels, process.stderr


def test_one_sigmoid_gives_two_labels_and_padding_is_as_in_keras(deploy):
    model = classifier(mask=False, head=(1, "sigmoid"), output_sequence_length=8)
    chances = predicted(model, [*TEXTS, ""])[:, 0]
    labels, scores = zip(*deploy(model).classify([*TEXTS, ""]), strict=True)
    assert labels == tuple(str(int(one > 0.5)) for one in chances) and len(set(labels)) == 2
    np.testing.assert_allclose(scores, np.maximum(chances, 1 - chances), atol=1e-5)


@pytest.mark.zoo
def test_a_subclassed_model_with_logits_and_no_word_of_english(deploy):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = layers.TextVectorization(split="character", vocabulary=list("好坏电影"))
            self.table, self.attention = (
                layers.Embedding(6, 3, mask_zero=True),
                layers.MultiHeadAttention(2, 8),
            )

        def call(self, text):
            x = self.table(self.words(tf.strings.regex_replace(text, "。", "")))
            return 50 * self.attention(x, x)[:, 0]

    model, texts = Model(), ["好电影。", "坏。电影很坏"]
    expected = tf.nn.softmax(model(tf.constant(texts))).numpy()
    deployed = deploy(model, seq_len=8)
    np.testing.assert_allclose([score for _, score in deployed.classify(texts)], expected.max(1), atol=1e-5)
    with pytest.raises(AttnError, match="text 1 has 9 tokens; this model takes at most 8"):
        deployed.classify(["好" * 9])


def test_text_beside_another_input():
    inner, size = classifier(output_sequence_length=4), keras.Input((3,), name="size")
    text = keras.Input((1,), dtype="string", name="title")
    model = keras.Model({"title": text, "size": size}, inner(text) + size)
    original, sizes = opened(model), tf.ones((1, 3))
    (answer,) = original.expected(
        Vectorizer(original.tokenizer).encode(TEXTS[5], 4, False) | {"size": sizes}
    ).values()
    np.testing.assert_allclose(answer, model({"title": tf.constant([[TEXTS[5]]]), "size": sizes}), rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (
            {"standardize": lambda text: tf.strings.substr(text, 0, 9)},
            {},
            "'<lambda>' cannot be carried.*Substr",
        ),
        ({"standardize": lambda text: replace(text, r"\pL", "")}, {}, r"cannot be carried.*uses \\p"),
        ({"standardize": lambda text: replace(text, "(?i)é", "")}, {}, r"uses \(\?i"),
        ({"split": lambda text: tf.strings.split(text, ",")}, {}, "'words' has split='<lambda>'"),
        ({"before": layers.Lambda(tf.io.encode_base64, (1,))}, {}, "before layer 'words'.*EncodeBase64"),
        ({"mask": False}, {}, "padding changes this model's results. Give one --seq-len"),
        ({"output_sequence_length": 8}, {"seq_len": 9}, "--seq-len must end at 8"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(config, options, message):
    with pytest.raises(AttnError, match=message):
        opened(classifier(**config), **options)


def test_a_layer_that_behaves_otherwise_is_caught_by_its_ids():
    class Reversed(layers.TextVectorization):
        def call(self, inputs):
            return super().call(inputs)[:, ::-1]

    stack = [
        Reversed(vocabulary=["a", "b"], output_sequence_length=4),
        layers.Embedding(4, 2),
        layers.Flatten(),
    ]
    with pytest.raises(AttnError, match=r"cannot be carried.*it turns '.*' into"):
        opened(keras.Sequential([keras.Input((1,), dtype="string"), *stack]))


def test_other_uses_of_strings_are_refused():
    text, inner = keras.Input((1,), dtype="string", name="city"), classifier(output_sequence_length=4)
    looked_up = layers.Embedding(3, 2)(layers.StringLookup(vocabulary=["a", "b"])(text))
    for outputs, message in (
        (looked_up, "0 TextVectorization"),
        ([inner(text), looked_up], "and nowhere else"),
        (
            layers.Dense(2)(layers.TextVectorization(vocabulary=["a"], output_mode="count")(text)),
            "output_mode",
        ),
    ):
        with pytest.raises(AttnError, match=message):
            opened(keras.Model(text, outputs))
