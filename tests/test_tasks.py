"""Pairs, entities, answers and chunks, from Python and from the command."""

import json
import os
import pty
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.data.dataset import open_data
from attn_export.data.samples import samples_of
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.commands.run import Request
from attn_runtime.commands.run import run as run_command
from attn_runtime.tasks.spans.entities import joined
from attn_runtime.tasks.spans.windows import Document
from attn_runtime.tasks.spans.words import Word
from tests.checkpoints import VOCABULARY, checkpoint, sentences
from tests.conftest import assert_refused, run, runtime_cli

TAGS = {"0": "O", "1": "B-PET", "2": "I-PET"}
QUERY, PASSAGES = "a good film", ["the cat sat", "a very bad film", "it was not good", "dogs ran in the park"]
LONG = "  Thé cats, " + ".\n".join(sentences(12, seed=3))


def exported(factory, name, format, config=None, **options):
    folder = factory.mktemp(name)
    source = checkpoint(folder, name, **config or {})
    return attn_export.export(source, format=format, seq_len=24, out=folder / "bundle", **options)


@pytest.fixture(scope="module")
def reranking(tmp_path_factory):
    return exported(
        tmp_path_factory, "bert-reranker", "tflite", precision="int8", calibration=sentences(40, longest=12)
    )


@pytest.fixture(scope="module")
def reranker(reranking):
    return attn_runtime.load(reranking.bundle)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return attn_runtime.load(exported(tmp_path_factory, "bert-tokens", "tflite", {"id2label": TAGS}).bundle)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return attn_runtime.load(exported(tmp_path_factory, "bert-spans", "onnx").bundle)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return attn_runtime.load(exported(tmp_path_factory, "bert-cls", "onnx").bundle)


def pair_ids(first, second):
    ids = [VOCABULARY.index(word) for word in f"[CLS] {first} [SEP] {second} [SEP]".split()]
    return {"input_ids": [ids], "token_type_ids": [(np.arange(len(ids)) > ids.index(3)).astype(int)]}


def test_reranking_gives_each_pairs_logit_best_first(reranker):
    logits = [
        reranker.run(pair_ids(QUERY, one.replace("dogs", "dog ##s")))["logits"][0, 0] for one in PASSAGES
    ]
    assert reranker.rerank(QUERY, PASSAGES) == [(index, logits[index]) for index in np.argsort(logits)[::-1]]
    assert reranker.classify([(QUERY, PASSAGES[0])])[0][1] == pytest.approx(1 / (1 + np.exp(-logits[0])))
    assert reranker.rerank(QUERY, []) == []
    with pytest.raises(AttnError, match="text 2 has 36 tokens"):
        reranker.rerank(QUERY, ["a", "cat " * 30])
    assert reranker.rerank(QUERY, ["cat " * 30], truncate=True) == reranker.rerank(QUERY, ["cat " * 18])


def test_a_pair_without_segment_ids_gets_them(reranker, tmp_path):
    pair = pair_ids(QUERY, PASSAGES[0])
    right, unmarked = reranker.run(pair)["logits"], {"input_ids": np.array(pair["input_ids"])}
    assert reranker.run(unmarked)["logits"] == reranker.run_all([unmarked])[0]["logits"] == right
    assert reranker.run(unmarked | {"token_type_ids": 0 * unmarked["input_ids"]})["logits"] != right
    with pytest.raises(AttnError, match=r"3 separator tokens.*token_type_ids"):
        reranker.run(pair_ids("a [SEP] cat", "a dog")["input_ids"])
    folder = checkpoint(tmp_path, "bert-reranker")
    original, padded = (
        open_source(folder, Options(seq_len=24), None),
        np.pad(pair["input_ids"], [(0, 0), (0, 2)]),
    )
    (sample,) = samples_of(open_data(padded), original, [])
    assert sample["token_type_ids"].tolist() == [[0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0]]
    (folder / "vocab.txt").unlink()  # now nothing says which id is the separator
    with pytest.raises(AttnError, match="token_type_ids"):
        list(samples_of(open_data(padded), open_source(folder, Options(seq_len=24), None), []))


def test_a_reranker_is_calibrated_and_judged_on_pairs(reranking, reranker, tmp_path):
    assert any("40 line(s) were given a query" in note for note in reranking.notes)
    assert attn_export.check_data(reranking.bundle, [(QUERY, one) for one in sentences(12, 1, 12)]).passed
    original = open_source(checkpoint(tmp_path, "bert-reranker"), Options(seq_len=24), None)
    given = [(QUERY, PASSAGES[0]), f"{QUERY}\t{PASSAGES[0]}", PASSAGES[1]]
    as_tuple, with_tab, made = samples_of(open_data(given), original, [])
    for sample in (as_tuple, with_tab):
        assert sample["input_ids"].tolist() == pair_ids(QUERY, PASSAGES[0])["input_ids"]
    assert made["token_type_ids"].sum() == len(PASSAGES[1].split()) + 1
    with np.load(reranking.bundle / "vectors.npz") as stored:
        assert all(stored[key].any(1).all() for key in stored if "token_type_ids" in key)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X O I-X", ["X:a b", "X:d"]),
        ("B-X B-X I-X I-Y", ["X:a", "X:b c", "Y:d"]),
        ("S-X I-X E-X I-X", ["X:a", "X:b c", "X:d"]),
        ("X X Y O", ["X:a b", "Y:c"]),
        ("E-MAIL E-MAIL O U-BOAT", ["E-MAIL:a b", "U-BOAT:d"]),
    ],
)
def test_words_join_into_entities(tags, expected):
    words = [Word(at, at + 1, 2 * at, 2 * at + 1) for at in range(4)]
    found = joined("a b c d", words, [(tag, 0.5) for tag in tags.split()], tags.split())
    assert [f"{one.label}:{one.text}" for one in found] == expected


def test_a_word_is_labelled_by_its_first_token(tagger):
    text = " The  cafés sat, dogs ran"
    logits = tagger.run(tagger.tokenizer.encode(text, 24, False))["logits"][0]
    first_tokens = {"The": 1, "cafés": 2, "sat": 4, ",": 5, "dogs": 6, "ran": 8}
    expected = [word for word, at in first_tokens.items() if logits[at].argmax()]
    found = tagger.entities(text)
    assert expected
    assert [word for one in found for word in one.text.replace(",", " , ").split()] == expected
    assert all(text[one.start : one.end] == one.text and one.label == "PET" for one in found)
    assert tagger.entities(" \n") == []


def test_entities_of_a_text_longer_than_the_model(tagger, monkeypatch):
    def cats(samples, progress=None):
        assert all(sample["input_ids"].shape[1] <= 24 for sample in samples)
        return [{"logits": np.eye(3)[1 * (one["input_ids"] == VOCABULARY.index("cat"))]} for one in samples]

    monkeypatch.setattr(tagger.runner, "run_all", cats)
    places = [at for at in range(len(LONG)) if LONG.startswith("cat", at)]
    assert len(places) > 3
    assert [one.start for one in tagger.entities(LONG)] == places


def test_a_word_is_labelled_in_the_window_that_shows_most_around_it(tagger, monkeypatch):
    def blind_at_the_edges(samples, progress=None):
        """It misses the two words at each end of a window."""
        found = [1 * (one["input_ids"] == VOCABULARY.index("cat")) for one in samples]
        for tags in found:
            tags[:, :3] = tags[:, -3:] = 0
        return [{"logits": np.eye(3)[tags]} for tags in found]

    monkeypatch.setattr(tagger.runner, "run_all", blind_at_the_edges)
    assert [one.start for one in tagger.entities("cat " * 70)] == list(range(8, 4 * 68, 4))


@pytest.mark.parametrize(("room", "overlap"), [(1, 0), (2, 1), (5, 0), (7, 3), (22, 21), (999, 9)])
def test_windows_cover_every_token(encoder, room, overlap):
    document = Document.of(encoder.tokenizer, f"{LONG} cat{'s' * 12} ran", "the text")
    windows = document.windows(room, overlap)
    covered = [range(one.first, one.first + len(one.ids)) for one in windows]
    assert set().union(*covered) == set(range(len(document.ids)))
    assert max(map(len, covered)) <= room
    assert all(0 <= one.stop - after.start <= overlap for one, after in pairwise(covered))


def test_the_answer_is_the_likeliest_span(reader):
    context = "the cat sat on a mat in the park"
    logits = reader.run(pair_ids(QUERY, context))["logits"][0]
    chances = np.exp(logits[5:-1]) / (np.exp(logits[5:-1]).sum(0) + np.exp(logits[0]))
    joint = np.triu(np.outer(*chances.T))
    first, last = np.unravel_index(joint.argmax(), joint.shape)
    answer = reader.answer(QUERY, context)
    assert answer.text == context[answer.start : answer.end] == " ".join(context.split()[first : last + 1])
    assert answer.score == pytest.approx(joint.max(), rel=1e-4)


@pytest.mark.parametrize("before", [0, 13, 14, 15, 16, 17, 60])
def test_an_answer_is_found_wherever_it_is_in_a_long_context(reader, monkeypatch, before):
    def dog_to_park(samples, progress=None):
        ends = [VOCABULARY.index("dog"), VOCABULARY.index("park")]
        return [{"logits": 9.0 * (one["input_ids"][..., None] == ends)} for one in samples]

    monkeypatch.setattr(reader.runner, "run_all", dog_to_park)
    answer = reader.answer(QUERY, "café " * before + "Dogs in parks" + " cat" * (60 - before))
    assert answer[:3] == ("Dogs in parks", 5 * before, 5 * before + 13)


def test_chunks_overlap_and_say_where_they_are(encoder):
    chunks = encoder.embed_chunks(LONG, tokens=16, overlap=4, prefix="good film")
    assert (chunks[0].start, chunks[-1].end) == (2, len(LONG))
    assert all(one.start < after.start < one.end for one, after in pairwise(chunks))
    alone = encoder.embed([f"good film {LONG[one.start : one.end]}" for one in chunks])
    np.testing.assert_array_equal([one.embedding for one in chunks], alone)
    assert encoder.embed_chunks("") == []


def test_normalize(encoder):
    plain = encoder.embed(PASSAGES)
    lengths = np.linalg.norm(plain, axis=1, keepdims=True)
    assert lengths.min() > 2
    np.testing.assert_allclose(encoder.embed(PASSAGES, normalize=True), plain / lengths, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("encoder", lambda one: one.rerank("a", ["b"]), "`rerank` does not suit .* Use `embed`"),
        ("encoder", lambda one: one.embed([("a", "b")]), "takes one text at a time"),
        ("encoder", lambda one: one.embed_chunks("a", tokens=99), "takes 3 to 24"),
        ("encoder", lambda one: one.embed_chunks("a", overlap=22), "expected 0 to 21"),
        ("tagger", lambda one: one.classify(["a"]), "Use `entities`"),
        ("tagger", lambda one: one.entities(["a"]), "is a list; expected a string"),
        ("reranker", lambda one: one.answer("a", "b"), "Use `rerank`"),
        ("reranker", lambda one: one.rerank("a", "b"), "list of strings"),
        ("reader", lambda one: one.answer("a", " \n"), "the context is empty"),
        ("reader", lambda one: one.answer("", "a"), "the question is empty"),
        ("reader", lambda one: one.answer(LONG, "a"), "check that the question comes first"),
        ("reader", lambda one: run_command(one, Request(text=["a"])), "Add --question"),
        ("reranker", lambda one: run_command(one, Request(text=["a"])), "Add --query or --pair"),
        ("tagger", lambda one: run_command(one, Request(text=["a"], query="b")), "--query needs"),
        ("tagger", lambda one: run_command(one, Request(image=["a.jpg"])), "takes --text or --input"),
    ],
)
def test_calls_that_do_not_suit(request, name, call, message):
    with pytest.raises(AttnError, match=message):
        call(request.getfixturevalue(name))


def test_each_task_from_the_command(reranker, tagger, reader, encoder, tmp_path):
    def records(model, *words):
        process = run(sys.executable, model.bundle.path / "check.pyz", "run", "--json", *words)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    (tmp_path / "lines.txt").write_text("\n".join(PASSAGES))
    (tmp_path / "long.txt").write_text(LONG, "utf-8")
    ranked = records(reranker, "--query", QUERY, "--text-file", tmp_path / "lines.txt")
    assert [(one["index"], one["score"]) for one in ranked] == reranker.rerank(QUERY, PASSAGES)
    (paired,) = records(reranker, "--text", QUERY, "--pair", PASSAGES[0])
    assert paired["score"] == reranker.classify([(QUERY, PASSAGES[0])])[0][1]
    document = ("--document", tmp_path / "long.txt")
    assert records(tagger, *document) == [{"index": 0, **one._asdict()} for one in tagger.entities(LONG)]
    assert records(reader, *document, "--question", QUERY) == [
        {"index": 0, **reader.answer(QUERY, LONG)._asdict()}
    ]
    records(encoder, *document, "--normalize", "--output", tmp_path / "chunks.npz")
    with np.load(tmp_path / "chunks.npz") as saved:
        chunks = encoder.embed_chunks(LONG, normalize=True)
        assert saved["start"].tolist() == [one.start for one in chunks]
        np.testing.assert_array_equal(saved["embedding"], [one.embedding for one in chunks])
    assert_refused(runtime_cli("run", tagger.bundle.path, "--text", os.fsdecode(b"caf\xe9")), "not UTF-8")


def test_progress_shows_on_a_terminal_only(encoder):
    words = ["run", encoder.bundle.path, "--text", "a", "--text", "the cat"]
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "wb") as stderr:
        process = subprocess.run(
            [sys.executable, "-m", "attn_runtime", *words], stdout=subprocess.PIPE, stderr=stderr, check=True
        )
        os.set_blocking(screen, False)
        assert b"#] 2/2" in shown.read(4096)
    piped = runtime_cli(*words)
    assert (piped.stdout, piped.stderr) == (process.stdout.decode(), "")
