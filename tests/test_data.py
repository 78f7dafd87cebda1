import numpy as np
import pytest
import tensorflow as tf

from attn_export.data import reading
from attn_export.data.reading import open_data
from attn_export.data.samples import samples_of
from attn_export.data.split import MAX_HELD_OUT, split
from attn_export.options import Options
from attn_export.sources.opening import open_source
from attn_runtime import AttnError
from attn_runtime.inputs import concatenate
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
    "tensor": lambda path: tf.constant(X),
    "samples": lambda path: (sample for sample in X),
    "batches": lambda path: [{"x": X[:5]}, {"x": X[5:]}],
    "dataset": lambda path: tf.data.Dataset.from_tensor_slices(X),
    "labelled dataset": lambda path: tf.data.Dataset.from_tensor_slices((X, np.arange(12))).batch(5),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form, original, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 1000)
    np.testing.assert_array_equal(read(FORMS[form](tmp_path), original)["x"], X)


def test_npz_keys_in_any_order_and_a_single_sample(original, tmp_path):
    np.testing.assert_array_equal(read(saved(tmp_path / "a.npz", mask=MASK > 0, x=X), original)["mask"], MASK)
    np.testing.assert_array_equal(read(saved(tmp_path / "a.npz", mask=MASK[0], x=X[0]), original)["x"], X[:1])


def test_large_files_are_read_in_pieces(tmp_path):
    pieces = list(open_data(saved(tmp_path / "a.npy", np.zeros((100, 128, 512), np.float32))).pieces)
    assert sum(map(len, pieces)) == 100
    assert max(piece.nbytes for piece in pieces) <= reading.PIECE_BYTES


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
