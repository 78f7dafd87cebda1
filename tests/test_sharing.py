"""A bundle gives nothing private away, and an export replaces nothing of the user's."""

import errno
import io
import os
import shutil
import zipfile

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.bundle import atomic_write
from attn_runtime import AttnError
from attn_runtime.bundle import vectors
from tests import user_code
from tests.checkpoints import checkpoint, sentences
from tests.conftest import contents
from tests.reference import normal, random_weights, structured

SMALL = {"d_model": 32, "precision": "int8"}


def stored_inputs(bundle, name):
    return [row for feed in vectors.read(attn_runtime.load(bundle).bundle)["input"] for row in feed[name]]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 40])
def test_no_array_can_be_read_back(export, format, count):
    data = normal(count, 40, 64) + 5
    bundle = export(random_weights(gain=0.3), format=format, precision="int8", calibration=data).bundle
    tokens, stored = data.reshape(-1, 64) - 5, np.concatenate(stored_inputs(bundle, "x"))
    assert np.abs(stored.mean() - 5) < 1  # at the data's level, so that the check means something
    assert np.abs(np.corrcoef(tokens, stored)[: len(tokens), len(tokens) :]).max() < 0.75


@pytest.mark.slow
def test_no_text_can_be_read_back_unless_asked(export, tmp_path):
    source, private = checkpoint(tmp_path, "bert-mean"), sentences(40, longest=12)
    for keep in (False, True):
        result = export(source, precision="int8", seq_len=16, calibration=private, keep_samples=keep)
        encode = attn_runtime.load(result.bundle).tokenizer.encode
        secrets = {tuple(encode(line, 16, True)["input_ids"][0]) for line in private}
        stored = {tuple(np.trim_zeros(row)) for row in stored_inputs(result.bundle, "input_ids")}
        assert (bool(secrets & stored), result.holds_samples) == (keep, keep)


@pytest.mark.slow
def test_the_maps_and_samples_do_not_depend_on_which_samples_were_given(export):
    data = 3 + 0.7 * normal(2, 200, 10, 64)
    first, second = (contents(export(random_weights(gain=0.3), calibration=one).bundle) for one in data)
    (ours, theirs) = (
        np.load(io.BytesIO(one[next(k for k in one if k.name == "vectors.npz")])) for one in (first, second)
    )
    np.testing.assert_array_equal(ours["0/input/x"], theirs["0/input/x"])
    assert [content for path, content in first.items() if path.name == "diagnostics.npz"] == [
        content for path, content in second.items() if path.name == "diagnostics.npz"
    ]


@pytest.mark.slow
def test_no_path_is_in_a_bundle_and_the_source_is_still_found(tmp_path, format):
    source = tmp_path / "secret-project/inner/weights.npz"
    source.parent.mkdir(parents=True)
    np.savez(source, **random_weights())
    bundle = attn_export.export(source, heads=4, format=format, out=tmp_path / "a/b/c/d/out").bundle
    with zipfile.ZipFile(bundle / "check.pyz") as checker:
        everything = [*contents(bundle).values(), *map(checker.read, checker.namelist())]
    everything.append(attn_export.write_report(bundle).read_bytes())
    assert not any(word in one for one in everything for word in (b"secret-project", bytes(tmp_path)))
    assert attn_export.check_data(shutil.move(bundle, tmp_path / "a/moved"), structured(4, 10)).passed


@pytest.mark.slow
def test_another_source_never_replaces_a_default_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("cats", "dogs")):
        (tmp_path / name).mkdir()
        np.savez(
            f"{name}/model.npz",
            **{f"{n}/{key}": one for n in "ab" for key, one in random_weights(seed=seed).items()},
        )
    bundle = attn_export.export("cats/model.npz", heads=4, layer=0).bundle
    before = contents(bundle)
    for source, layer in (("dogs/model.npz", 0), ("cats/model.npz", 1)):
        with pytest.raises(AttnError, match=f"another source.* --out {bundle}"):
            attn_export.export(source, heads=4, layer=layer)
    assert contents(bundle) == before
    shutil.copy("dogs/model.npz", "cats/model.npz")  # the same source, trained further
    attn_export.export("cats/model.npz", heads=4, layer=0)
    assert contents(bundle) != before

    attn_export.export(f"{user_code.__file__}:tutorial_classifier")
    with pytest.raises(AttnError, match="another source"):
        attn_export.export(f"{user_code.__file__}:masked_classifier")


def test_the_users_files_in_a_bundle_are_kept(bundle, format):
    other = "onnx" if format == "tflite" else "tflite"
    for name in (f"model.{other}", "report.html"):
        (bundle / name).write_text("mine")
    for name, mode in ((f"model.{format}", 0o600), (".", 0o700)):
        (bundle / name).chmod(mode)
    with pytest.raises(AttnError, match=f"model.{other} is not part of the bundle"):
        attn_export.export(format=other, out=bundle, **SMALL)
    with pytest.raises(AttnError, match="was not written by attn-export"):
        attn_export.write_report(bundle)
    with (bundle / "run.log").open("w") as log:
        attn_export.export(format=format, out=bundle, **SMALL)
        log.write("still open")
    assert [(bundle / name).read_text() for name in (f"model.{other}", "report.html", "run.log")] == [
        "mine",
        "mine",
        "still open",
    ]
    assert [(bundle / name).stat().st_mode & 0o777 for name in (f"model.{format}", ".")] == [0o600, 0o700]


@pytest.mark.slow
def test_a_folder_that_cannot_be_moved_like_a_mount_point(tmp_path, monkeypatch):
    def busy(new, old, aside):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(atomic_write, "exchange", busy)
    (tmp_path / "out/stick/lost+found").mkdir(parents=True)
    for format in ("tflite", "onnx"):
        assert attn_runtime.check(
            attn_export.export(format=format, out=tmp_path / "out/stick", **SMALL).bundle
        ).passed
    assert sorted(path.name for path in (tmp_path / "out").rglob("[.ml]*")) == [
        "lost+found",
        "manifest.json",
        "model.onnx",
    ]
