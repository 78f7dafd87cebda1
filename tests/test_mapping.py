"""A large TFLite file is mapped, and not kept as a second copy of the weights."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import attn_runtime
from attn_runtime import AttnError
from attn_runtime.device import files
from attn_runtime.interpreters import tflite_file
from tests.conftest import OLD_PYTHON, needs_old_python, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")

IDS = np.arange(3, 30)[None]


@pytest.fixture
def folder(bundles, tmp_path):
    return shutil.copytree(bundles("llama"), tmp_path / "bundle")


@pytest.fixture
def mapped(folder, monkeypatch):
    """The model, and its answer from a private copy."""
    expected = attn_runtime.load(folder).run(IDS)["logits"]
    monkeypatch.setattr(tflite_file, "MIN_MAPPED_BYTES", 0)
    return attn_runtime.load(folder), expected


def test_the_copy_is_gone_once_the_model_runs(mapped, folder):
    (model, expected), size = mapped, (folder / "model.tflite").stat().st_size
    before = files.anonymous_bytes(files.MODEL_COPY)
    np.testing.assert_array_equal(model.run(IDS)["logits"], expected)
    assert files.anonymous_bytes(files.MODEL_COPY) <= before - size
    assert str(folder / "model.tflite") in Path("/proc/self/maps").read_text()


def test_it_outlives_a_rename_and_a_touch_and_refuses_an_overwrite(mapped, folder):
    model, expected = mapped
    model.run(IDS)
    file = folder.rename(folder.with_name("old")) / "model.tflite"
    os.utime(file, (0, 0))
    np.testing.assert_array_equal(model.run(IDS)["logits"], expected)
    file.write_bytes(b"short")
    with pytest.raises(AttnError, match="overwritten after the bundle was opened"):
        model.run(IDS)


def test_a_damaged_file_is_refused_at_once(mapped, folder):
    content = bytearray((folder / "model.tflite").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "model.tflite").write_bytes(content)
    with pytest.raises(AttnError, match="is damaged"):
        attn_runtime.load(folder)


@needs_old_python
def test_several_static_graphs(folder):
    script = (
        "import sys; sys.path.insert(0, sys.argv[1] + '/check.pyz'); import attn_runtime\n"
        "from attn_runtime.interpreters import tflite_file; tflite_file.MIN_MAPPED_BYTES = 0\n"
        "sys.exit(not attn_runtime.check(sys.argv[1]).passed)"
    )
    assert run(OLD_PYTHON, "-c", script, folder).returncode == 0
