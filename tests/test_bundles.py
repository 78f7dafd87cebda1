"""Bundles under hard use: damage, kills, full disks and races."""

import errno
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_runtime import AttnError
from attn_runtime.bundle.manifest import Manifest
from attn_runtime.bundle.migration import from_version_1
from attn_runtime.bundle.signature import Axis, Role, Signature, State, TensorSpec
from tests.conftest import assert_refused, cli, contents, run, runtime_cli
from tests.reference import normal

SMALL = {"d_model": 32, "precision": "int8"}
RELEASED = Path(__file__).parent / "bundles"


@pytest.mark.parametrize("version", [1, 2])
def test_bundles_of_each_format_version_open_whole(format, version, tmp_path):
    folder = shutil.copytree(RELEASED / f"v{version}-{format}", tmp_path / "bundle")
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == version
    result = attn_runtime.check(folder)
    assert result.passed
    assert min(result.drift_snr_db.values()) > 40  # it answers as it did when it was written
    assert attn_export.inspect(folder).sites == {"attention/qkv": "int8", "attention/out": "int8"}
    signature = attn_runtime.load(folder).signature
    assert (signature.lengths, signature.pads, signature.mask) == ((2, 4), True, "mask")
    assert signature.output("attention_weights").role is Role.ATTENTION
    assert attn_export.check_data(folder, normal(4, 3, 16)).passed


def test_a_version_1_text_classifier_keeps_its_scoring_and_its_unicode_form():
    fields = json.loads((RELEASED / "v1-onnx/manifest.json").read_text())
    fields["files"]["tokenizer.json"] = "0"
    fields["task"] = {
        "kind": "classification",
        "output": "output",
        "labels": ["a", "b"],
        "preprocessing": {"multi_label": True},
    }
    task = from_version_1(fields)["task"]
    assert (task["scoring"], task["preprocessor"]["normal_form"]) == ("sigmoid", "NFC")


def test_entry_points_axes_and_state_survive_the_manifest():
    manifest = Manifest.from_json((RELEASED / "v2-onnx/manifest.json").read_bytes())
    cache = TensorSpec("keys", "float32", ("batch", "past", 16))
    axes = (Axis("new", (1, 8)), Axis("past", (64,), pads=True))
    step = Signature(
        (cache,), (replace(cache, name="new_keys"),), 1, axes, "step", (State("keys", "new_keys", "past"),)
    )
    read = Manifest.from_json(replace(manifest, entries=(*manifest.entries, step)).to_json().encode())
    assert read.entries == (manifest.signature, step)
    assert list(map(step.graph_name, step.graphs)) == ["step_1_64", "step_8_64"]


@pytest.mark.slow
def test_the_same_command_gives_the_same_bytes(tmp_path, format):
    np.save(tmp_path / "data.npy", normal(12, 8, 32))
    words = [
        format,
        "--int8",
        "--d-model",
        32,
        "--padding-mask",
        "--seq-len",
        "4,8",
        "--calibration",
        tmp_path / "data.npy",
    ]
    assert cli(*words, "--out", tmp_path / "first").returncode == 0
    options = {"padding_mask": True, "seq_len": [4, 8], "calibration": tmp_path / "data.npy"}
    attn_export.export(format=format, out=tmp_path / "second", **SMALL, **options)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def damaged(content, chance):
    at, kind = chance.randrange(len(content)), chance.randrange(5)
    flipped = content[:at] + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :]
    return [flipped, flipped, content[:at], content[:at] + chance.randbytes(16) + content[at + 8 :], b""][
        kind
    ]


@pytest.mark.slow
def test_corruptions_never_crash_or_give_a_wrong_answer(bundle):
    """500 for each format."""
    x, chance, originals, refused = normal(2, 10, 64), random.Random(0), contents(bundle), 0
    expected = attn_runtime.load(bundle).run(x)["output"]
    for _ in range(500):
        name = chance.choice(sorted(originals))
        (bundle / name).write_bytes(damaged(originals[name], chance))
        try:
            np.testing.assert_array_equal(attn_runtime.load(bundle).run(x)["output"], expected)
            assert attn_runtime.check(bundle).passed
            # Only spacing changed.
            assert json.loads((bundle / name).read_bytes()) == json.loads(originals[name])
        except AttnError:
            refused += 1
        (bundle / name).write_bytes(originals[name])
    assert refused > 480


def test_damage_exits_2(bundle, format):
    (bundle / f"model.{format}").write_bytes(b"")
    assert_refused(runtime_cli("check", bundle), "is damaged")
    assert_refused(cli("check", bundle.parent), "is not a bundle")


def test_newer_formats_and_outside_paths_are_refused(bundle):
    file = bundle / "manifest.json"
    manifest = Manifest.from_json(file.read_bytes())
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(AttnError, match="format version 99"):
        attn_runtime.load(bundle)
    manifest.files["../weights.npz"] = "0"
    file.write_text(manifest.to_json())
    with pytest.raises(AttnError, match="outside the bundle"):
        attn_runtime.load(bundle)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields.update(later=1),
        lambda fields: fields["source"].update(later=1),
        lambda fields: fields["task"]["preprocessor"].update(later=1),
        lambda fields: fields["variants"][0].update(later=1),
        lambda fields: fields["entries"][0]["axes"][0].update(later=1),
        lambda fields: fields["entries"][0]["inputs"][0].update(role="later"),
    ],
)
def test_a_sound_manifest_with_something_unknown_asks_for_an_upgrade(change):
    fields = json.loads((RELEASED / "v2-onnx/manifest.json").read_text())
    del fields["checksum"]
    change(fields)
    fields["checksum"] = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    with pytest.raises(AttnError, match=r"needs 'later'.*Upgrade attn-runtime"):
        Manifest.from_json(json.dumps(fields).encode())


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("someone else's")
    with pytest.raises(AttnError, match="holds other files"):
        attn_export.export(out=tmp_path, **SMALL)
    assert contents(tmp_path) == {Path("manifest.json"): b"someone else's"}


def test_files_added_to_a_bundle_survive_an_export_over_it(bundle, format):
    (bundle / "notes").mkdir()
    (bundle / "notes/manifest.json").write_text("mine")
    (bundle / "report.html").write_text('<p class="note">Exported by attn-export 0.1.0.</p>')
    other = "onnx" if format == "tflite" else "tflite"
    attn_export.export(format=other, out=bundle, **SMALL)
    assert (bundle / "notes/manifest.json").read_text() == "mine"
    assert not (bundle / "report.html").exists()
    assert [path.name for path in bundle.glob("model.*")] == [f"model.{other}"]


def test_a_full_disk_leaves_the_old_bundle(bundle, monkeypatch):
    before = contents(bundle.parent)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        attn_export.export(out=bundle, **SMALL)
    assert contents(bundle.parent) == before


KILL = """
import os, pkgutil, sys
import attn_export
from attn_export import pipeline
owner, _, name = sys.argv[2].rpartition(".")
target = pkgutil.resolve_name("attn_export." + owner)
real = getattr(target, name)
setattr(target, name, lambda *args, **kwargs: (real(*args, **kwargs), os.kill(os.getpid(), 9)))
attn_export.export(d_model=32, precision="int8", out=sys.argv[1])
"""


@pytest.mark.slow
def test_a_kill_at_each_stage_leaves_a_whole_bundle(tmp_path):
    bundle = shutil.copytree(RELEASED / "v1-onnx", tmp_path / "out/bundle")
    (bundle / "mine.txt").write_text("mine")
    before = contents(bundle)
    stages = ["pipeline.calibrate", "pipeline.convert", "pipeline.verify", "bundle.atomic_write._flush"]
    for stage in [*stages, "bundle.atomic_write._carry_over"]:
        assert run(sys.executable, "-c", KILL, bundle, stage).returncode == -signal.SIGKILL
        assert contents(bundle) == before
    assert (
        run(sys.executable, "-c", KILL, bundle, "bundle.atomic_write.exchange").returncode == -signal.SIGKILL
    )
    assert attn_runtime.check(bundle).runtime == "ai-edge-litert"
    assert (bundle / "mine.txt").read_text() == "mine"
    attn_export.export(out=bundle, **SMALL)
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.slow
def test_two_exports_to_one_folder_at_once(tmp_path):
    command = [
        sys.executable,
        "-m",
        "attn_export",
        "tflite",
        "--int8",
        "--out",
        tmp_path / "out/bundle",
        "--d-model",
    ]
    processes = [subprocess.Popen([*command, width], stdout=subprocess.DEVNULL) for width in ("32", "40")]
    assert [process.wait() for process in processes] == [0, 0]
    assert attn_runtime.check(tmp_path / "out/bundle").passed
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["bundle"]
