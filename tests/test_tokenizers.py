"""A bundle's tokenizer gives the ids that transformers gives, on every release of tokenizers."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import attn_runtime
from attn_export.sources.hub.registry import opened
from attn_export.sources.hub.settings.tokenizer import definition_of, gives_segments
from attn_runtime import AttnError
from attn_runtime.bundle.task import Text
from attn_runtime.tasks.spans.windows import Document
from attn_runtime.tasks.tokenizer import Tokenizer
from tests.checkpoints import RECORDED, write_json
from tests.conftest import OLD_PYTHON, run
from tests.preprocessors import PAIRS, TEXTS, TOKENIZERS, write_tokenizer

EXPECTED = json.loads((RECORDED / "tokenizers.json").read_text())


def definition(folder):
    with opened(str(folder)) as checkpoint:
        return definition_of(checkpoint), gives_segments(checkpoint)


def tokenizer_of(folder, name):
    text, segments = definition(write_tokenizer(folder, name))
    return Tokenizer(text, Text(pairs="allowed"), segments)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_ids_are_those_of_transformers(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, name)
    assert [tokenizer.encode(text, 200, False)["input_ids"][0].tolist() for text in TEXTS] == EXPECTED[name][
        "texts"
    ]
    pairs = [tokenizer.encode(pair, limit, True) for pair in PAIRS for limit in (15, 16, 200)]
    assert [
        [one[key][0].tolist() if key in one else None for key in ("input_ids", "token_type_ids")]
        for one in pairs
    ] == EXPECTED[name]["pairs"]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_words_are_where_transformers_finds_their_tokens(tmp_path, name):
    tokenizer = tokenizer_of(tmp_path, name)
    for text, offsets in zip(TEXTS, EXPECTED[name]["offsets"], strict=True):
        words = Document.of(tokenizer, text, "the text").words
        assert "".join(text[word.start : word.end] for word in words).replace(" ", "") == "".join(
            text.split()
        )
        for word in words:
            theirs = text[offsets[word.first][0] : offsets[word.stop - 1][1]]
            # An accent that is a character of its own stays with its letter here, and not there.
            assert text[word.start : word.end].strip("\u0301\u09bc") == theirs.strip().strip("\u0301\u09bc")


def work_of(tokenizer, text):
    """The lines of Python that find a text's windows, and the characters that its chunks then hold."""
    lines, before = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        windows = Document.of(tokenizer, text, "the text").windows(126, 31)
    finally:
        sys.settrace(before)
    return lines, sum(one.words[-1].end - one.words[0].start for one in windows)


@pytest.mark.parametrize("name", ["xlm-roberta", "uncased", "roberta"])
@pytest.mark.parametrize(
    "unit",
    ["\u732b" * 96 + "\u72ac", "\u72ac", "\u72ac ", "a\u2603", "cat", "\u0301", "\u200b", " "],
    ids=lambda unit: ascii(unit[-2:]),
)
def test_a_long_text_takes_work_in_proportion(tmp_path, name, unit):
    tokenizer = tokenizer_of(tmp_path, name)
    short, long = (work_of(tokenizer, f" a{unit * (size // len(unit))} a") for size in (1000, 4000))
    assert long[0] < 5 * short[0]
    assert long[1] < 5 * short[1]


def test_the_oldest_tokenizers_give_the_same_ids(tmp_path):
    if not OLD_PYTHON.exists() or run(OLD_PYTHON, "-c", "import tokenizers").returncode:
        pytest.skip("needs the environment of tests/tflite-runtime.txt")
    require_same_ids(OLD_PYTHON, tmp_path)


def require_same_ids(python, folder):
    definitions = {name: definition(write_tokenizer(folder / name, name))[0] for name in TOKENIZERS}
    script = """
import json, sys
from attn_runtime.bundle.task import Text
from attn_runtime.tasks.tokenizer import Tokenizer
definitions, items = json.load(sys.stdin)
loaded = {name: Tokenizer(one, Text(pairs="allowed")) for name, one in definitions.items()}
print(json.dumps({
    name: [one.encode(item, 200, False)["input_ids"][0].tolist() for item in items]
    for name, one in loaded.items()
}))
"""
    environment = os.environ | {"PYTHONPATH": str(Path(attn_runtime.__file__).parent.parent)}
    process = run(python, "-c", script, input=json.dumps([definitions, [*TEXTS, PAIRS[0]]]), env=environment)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        name: [*one["texts"], one["pairs"][2][0]] for name, one in EXPECTED.items()
    }


@pytest.mark.parametrize("added", ["<mask>", "b"])
def test_unigram_pieces_are_those_that_the_library_picks(added):
    random = np.random.default_rng(0)

    def drawn(alphabet, longest):
        return "".join(random.choice(list(alphabet), random.integers(1, longest + 1)))

    # Whole scores give many ties. "c" is only in longer pieces, and "d" is in none.
    pieces = {random.choice(["", "\u2581"]) + drawn("abc", 4) for _ in range(60)} - {"c"} | {"\u2581", "b"}
    vocabulary = [[piece, -float(random.integers(1, 6))] for piece in ["<unk>", "<mask>", *sorted(pieces)]]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    token = {"id": [piece for piece, _ in vocabulary].index(added), "content": added, **flags}
    text = json.dumps(
        {
            "version": "1.0",
            "added_tokens": [token],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"},
            "model": {"type": "Unigram", "unk_id": 0, "vocab": vocabulary},
        }
    )
    ours, theirs = Tokenizer(text), tokenizers.Tokenizer.from_str(text).compile()
    for sample in (drawn([*"aabbccd ", "<mask>"], 20) for _ in range(300)):
        assert ours.ids(sample) == list(theirs.encode(sample).ids), sample


def test_a_release_that_would_ignore_settings_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "0.19.1")
    with pytest.raises(AttnError, match=r"needs 0\.20 or later"):
        tokenizer_of(tmp_path, "uncased")


def test_dropout_in_a_tokenizer_that_is_taken_as_it_is(tmp_path):
    write_json(
        write_tokenizer(tmp_path, "dropout"),
        "tokenizer_config.json",
        {"tokenizer_class": "TokenizersBackend"},
    )
    tokenizer = Tokenizer(definition(tmp_path)[0])
    assert {tuple(tokenizer.ids(TEXTS[1])) for _ in range(20)} == {
        tuple(EXPECTED["roberta"]["texts"][1][1:-1])
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("caf\udce9", r"lone surrogate '\\udce9' at character 3"),
        ("café".encode("latin-1"), "is a bytes; expected a string. Decode it"),
        (None, "is a NoneType"),
        ("a" * 1_000_001, "the limit is 1000000"),
    ],
    ids=["surrogate", "bytes", "none", "long"],
)
def test_what_is_not_text(tmp_path, text, message):
    with pytest.raises(AttnError, match=message):
        tokenizer_of(tmp_path, "uncased").encode(text, 16, True)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (
            "config.json",
            {"model_type": "bert", "tokenizer_class": "BertJapaneseTokenizer"},
            "BertJapaneseTokenizer",
        ),
        ("tokenizer_config.json", {"tokenizer_class": "RobertaTokenizer"}, "with a WordPiece vocabulary"),
        ("tokenizer_config.json", {"do_basic_tokenize": False}, "do_basic_tokenize"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Own"]}}, "auto_map"),
        ("tokenizer.json", {"model": 3}, "files are damaged"),
    ],
)
def test_settings_that_are_not_implemented(tmp_path, file, content, message):
    write_json(write_tokenizer(tmp_path, "uncased"), file, content)
    with pytest.raises(AttnError, match=message):
        definition(tmp_path)
