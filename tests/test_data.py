import json

import numpy as np
import pytest
import tensorflow as tf

from attn_export.data import dataset
from attn_export.data.dataset import open_data, require_table
from attn_export.data.samples import samples_of
from attn_export.data.split import MAX_HELD_OUT, split
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from attn_runtime.inputs import concatenate
from tests.checkpoints import checkpoint
from tests.conftest import runtime_cli
from tests.reference import normal

X = normal(12, 6, 8).astype(np.float16).astype(np.float32)
MASK = (np.arange(6) < np.arange(12)[:, None] % 4 + 3).astype(np.int32)


@pytest.fixture(scope="module")
def original():
    return open_source(None, Options(d_model=8, heads=2, seq_len=6, padding_mask=True), None)


def read(given, original):
    return concatenate(list(samples_of(open_data(given), original, [])))


def saved(path, array=None, **arrays):
    np.savez_compressed(path, **arrays) if arrays else np.save(path, array)
    return path


def folder_of(path):
    for index, sample in enumerate(X):
        np.save(path / f"{index:02}.npy", sample)
    (path / "._00.npy").write_text("what macOS leaves on a USB stick")
    return path


FORMS = {
    "npy": lambda path: saved(path / "a.npy", X),
    "float64": lambda path: saved(path / "a.npy", X.astype(np.float64)),
    "float16": lambda path: saved(path / "a.npy", X.astype(np.float16)),
    "big-endian": lambda path: saved(path / "a.npy", X.astype(">f4")),
    "Fortran order": lambda path: saved(path / "a.npy", np.asfortranarray(X)),
    "unnamed npz": lambda path: saved(path / "a.npz", arr_0=X),
    "folder": folder_of,
    "array": lambda path: X,
    "with targets": lambda path: (X, np.arange(12)),
    "named, with targets": lambda path: ({"x": X}, X + 1),
    "tensor": lambda path: tf.constant(X),
    "samples": lambda path: (sample for sample in X),
    "batches": lambda path: [{"x": X[:5]}, {"x": X[5:]}],
    "dataset": lambda path: tf.data.Dataset.from_tensor_slices(X),
    "labelled dataset": lambda path: tf.data.Dataset.from_tensor_slices((X, np.arange(12))).batch(5),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form, original, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "PIECE_BYTES", 1000)
    np.testing.assert_array_equal(read(FORMS[form](tmp_path), original)["x"], X)


def test_npz_keys_in_any_order_and_a_single_sample(original, tmp_path):
    np.testing.assert_array_equal(read(saved(tmp_path / "a.npz", mask=MASK > 0, x=X), original)["mask"], MASK)
    np.testing.assert_array_equal(read(saved(tmp_path / "a.npz", mask=MASK[0], x=X[0]), original)["x"], X[:1])


def test_large_files_are_read_in_pieces(tmp_path):
    pieces = list(open_data(saved(tmp_path / "a.npy", np.zeros((100, 128, 512), np.float32))).pieces)
    assert sum(map(len, pieces)) == 100
    assert max(piece.nbytes for piece in pieces) <= dataset.PIECE_BYTES


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X[..., :5], r"'x' has shape \[1, 6, 5\]; expected \[batch, seq, 8\]"),
        (normal(4, 9, 8), "length 9"),
        ({"features": X}, r"got inputs \['features'\]"),
        ({"x": X, "mask": MASK[:5]}, "'mask' is empty"),
        ({"x": X, "mask": MASK * 7}, "'mask' has values from 0 to 7"),
        (np.where(X > 2, np.nan, X), "'x' holds NaN"),
        (X[:0], "is empty"),
        ([], "holds no samples"),
        (["some text"], "is text"),
        (0 * X, "one constant value"),
        (7, "expected a path"),
    ],
)
def test_bad_data(given, message, original):
    with pytest.raises(AttnError, match=message):
        split(open_data(given), original, 0, list)


def test_bad_files(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "short.npy").write_bytes(saved(tmp_path / "a.npy", X).read_bytes()[:900])
    (tmp_path / "text.npz").write_text("no archive")
    for name, message in (
        ("pickled.npy", "pickled"),
        ("short.npy", "cut short"),
        ("text.npz", "not a zip"),
        ("gone.npy", "does not exist"),
    ):
        with pytest.raises(AttnError, match=message):
            open_data(tmp_path / name)


def test_held_out_samples_shape_nothing_even_when_repeated(original):
    data = normal(600, 6, 8)
    others, divided = split(open_data([data, data]), original, 0, list)
    used = {sample["x"].tobytes() for sample in others}
    held_out = {sample["x"].tobytes() for sample in divided.held_out}
    assert (len(held_out), len(used | held_out)) == (MAX_HELD_OUT, 600)
    assert not used & held_out
    assert {sample["x"].tobytes() for sample in divided.tuning} <= used
    assert any(sample.tobytes() in held_out for sample in data[500:])


def test_varied_ids_with_a_mask_of_ones_are_not_constant(tmp_path):
    original = open_source(checkpoint(tmp_path, "distilbert"), Options(seq_len=8), None)
    ids = np.random.default_rng(0).integers(5, 99, (20, 8))
    _, divided = split(open_data({"input_ids": ids, "attention_mask": ids * 0 + 1}), original, 0, list)
    assert (divided.origin, divided.calibration) == ("user", 16)


def test_an_unnamed_npz_to_run(shared_bundle, tmp_path):
    np.savez(tmp_path / "in.npz", normal(3, 10, 64))
    assert "[3, 10, 64]" in runtime_cli("run", shared_bundle, "--input", tmp_path / "in.npz").stdout


TEXTS = ['a "good" film, really', "the café; closed"]
TEXT_FORMS = {
    "list": lambda: TEXTS,
    "with targets": lambda: (TEXTS, [0, 1]),
    "array": lambda: np.array(TEXTS),
    "column": lambda: tf.constant(TEXTS)[:, None],
    "dataset": lambda: tf.data.Dataset.from_tensor_slices(TEXTS),
    "labelled dataset": lambda: tf.data.Dataset.from_tensor_slices((TEXTS, ["good", "bad"])).batch(2),
    "records": lambda: [{"label": "good", "Text": text} for text in TEXTS],
}
TEXT_FILES = {
    "a.csv": 'id,text,label\n1,"a ""good"" film, really",1\n\n2,the café; closed,0\n',
    "excel.CSV": '\ufeffMy reviews\r\nReview;stars\r\n"a ""good"" film, really";5\r\n'
    '"the café; closed";1\r\n;\r\n',
    "a.tsv": 'sentence\tlabel\na "good" film, really\t1\nthe café; closed\t0',
    "quoted.tsv": 'text\tlabel\n"a ""good"" film, really"\t1\nthe café; closed\t0',
    "a.jsonl": "".join(json.dumps({"id": "x", "text": text}) + "\n" for text in [*TEXTS, None]),
    "lines.txt": "\n".join(json.dumps({"tweet": text}) for text in TEXTS),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_every_form_of_text_gives_the_same_texts(form):
    assert list(open_data(TEXT_FORMS[form]()).pieces) == TEXTS


@pytest.mark.parametrize("name", TEXT_FILES)
def test_tables_and_records_give_their_text_column(name, tmp_path):
    (tmp_path / name).write_bytes(TEXT_FILES[name].encode())
    assert list(open_data(tmp_path / name).pieces) == TEXTS


def test_a_quotation_mark_that_opens_a_text_in_plain_tsv(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"Well" is a word\n"and so on\n')
    assert list(open_data(tmp_path / "a.tsv").pieces) == ['"Well" is a word', '"and so on']


def test_two_columns_are_a_pair_and_a_label_is_not(tmp_path):
    (tmp_path / "a.csv").write_text("passage,query\nthe cat,a dog\n")
    assert list(open_data(tmp_path / "a.csv").pieces) == [("a dog", "the cat")]
    original = open_source(checkpoint(tmp_path, "bert-labels"), Options(seq_len=8), None)
    samples = samples_of(open_data([("a dog", "the cat"), ("a dog", "good")]), original, [])
    assert [one["token_type_ids"].tolist() for one in samples] == [[[0, 0, 0, 0, 1, 1, 1]], [[0, 0, 0, 0]]]


ROWS = [f"the film number {number} was rather long" for number in range(6)]


def table(tmp_path, name, content, column=None):
    (tmp_path / name).write_text(content)
    data = open_data(tmp_path / name, column)
    return list(data.pieces), " ".join(data.notes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,summary\na,b", "starts with 'title,summary'; expected a header.*--column"),
        ("a.csv", "document,sentence_text,label\nd-17,a fine film,good", "not plain which.*--column"),
        ("a.csv", "id,document,text\nx,d-17,a fine film", "not plain which"),
        ("a.csv", "so dull,film\nquite long,film\nnice,review\nvery fine,film", "expected a header"),
        ("a.csv", "so nice,review\nquite long,film\nvery fine,film", "not plain which"),
        ("a.csv", "so dull\nreview\nvery fine", "expected a header"),
        ("a.csv", "text,label\none, two,3", "line 2 has more fields"),
        ("a.csv", 'text,label\n"one\ntwo', "cannot read"),
        ("a.jsonl", '{"title": "a", "summary": "b"}', r"has the text columns \['title', 'summary'\]"),
        ("a.jsonl", '{"document": "d-17", "sentence_text": "a fine film"}', "not plain which"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2, is not JSON"),
        ("a.json", "[1, 2]", "line 1, starts a JSON array"),
    ],
)
def test_tables_with_no_clear_text(name, content, message, tmp_path):
    with pytest.raises(AttnError, match=message):
        table(tmp_path, name, content)


def test_the_column_can_be_named_and_the_summary_names_it(tmp_path, export):
    content = "document,sentence_text,label\n" + "".join(
        f"d-{at},{row},good\n" for at, row in enumerate(ROWS)
    )
    assert table(tmp_path, "a.csv", content, "Sentence_Text")[0] == ROWS
    assert table(tmp_path, "a.csv", "text,Text\n1,the film", "Text")[0] == ["the film"]
    assert table(tmp_path, "a.csv", content, ["label", "sentence_text"])[0][0] == ("good", ROWS[0])
    with pytest.raises(AttnError, match="expected a header that names 'body'"):
        table(tmp_path, "a.csv", content, "body")
    with pytest.raises(AttnError, match="--column is for a table"):
        require_table("x", open_data(X, "x"))
    (tmp_path / "a.csv").write_text("id,review\n1,a cat sat\n2,\n3,the dog\n4,a dog sat\n")
    notes = export(checkpoint(tmp_path, "distilbert"), seq_len=8, calibration=tmp_path / "a.csv").notes
    assert "column 'review'" in notes[0]
    assert notes[1].startswith("1 row(s) had no text")


def test_no_row_is_lost_or_merged(tmp_path):
    pairs, _ = table(tmp_path, "a.csv", "text,context,label\none,,1\ntwo,in a shop,0\nthree,,1\n")
    assert pairs == ["one", ("two", "in a shop"), "three"]
    quoted = ['"so it starts', "goes on", 'and ends"', "alone"]
    for header, ending in (("text\tlabel", "\t1"), ("text", "")):
        assert table(tmp_path, "a.tsv", header + "".join(f"\n{row}{ending}" for row in quoted))[0] == quoted
    assert table(tmp_path, "a.tsv", 'text\tlabel\n"two\nlines"\t1\n')[0] == ["two\nlines"]
    commas = ["one, two", '"Well," she said', "three; four"]
    assert table(tmp_path, "a.csv", "\n".join(["text", *commas]))[0] == commas
    assert table(tmp_path, "a.csv", 'text\n"one, two"\nthree, four')[0] == ["one, two", "three, four"]
    assert table(tmp_path, "a.csv", f"text,label\n{'word ' * 30_000}end,1")[0] == ["word " * 30_000 + "end"]


def test_a_folder_is_read_whole_and_the_rest_is_named(tmp_path):
    for name in ("data/a", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        np.save(tmp_path / name / "x.npy", X)
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/back").symlink_to(tmp_path / "data")
    (tmp_path / "data/more.mat").write_text("another format")
    data = open_data(tmp_path / "data")
    assert len(list(data.pieces)) == 2
    assert "more.mat" in data.notes[0]
