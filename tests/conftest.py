import gc
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, and idle threads would spin on the others
    os.environ.update(
        dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), "1")
    )

import hypothesis
import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_runtime.bundle.folder import Bundle
from tests.reference import random_weights

ROOT = Path(__file__).parent.parent
OLD_PYTHON = ROOT / ".venv-tflite-runtime/bin/python"
FORMATS = ("tflite", "onnx")

needs_old_python = pytest.mark.usefixtures("old_python")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def run(*words, **keywords):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **keywords)


def cli(*words, **keywords):
    return run(sys.executable, "-m", "attn_export", *words, **keywords)


def runtime_cli(*words, **keywords):
    return run(sys.executable, "-m", "attn_runtime", *words, **keywords)


def assert_refused(process, *phrases):
    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr
    assert all(phrase in process.stderr for phrase in phrases), process.stderr


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_on_oldest_runtime(result):
    """Each bundle also has to pass on tflite-runtime 2.14 or onnxruntime 1.16, where those install."""
    variant = Bundle.open(result.bundle).manifest.variants[0]
    has_16_bits = variant.name == "integer-only" and (
        variant.oldest or variant.runtimes == ("ai-edge-litert",)
    )
    if OLD_PYTHON.exists() and variant.name != "int4" and not has_16_bits:
        process = run(OLD_PYTHON, result.bundle / "check.pyz")
        assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(autouse=True)
def seeded_weights():
    """So that a test's models do not depend on which tests ran before it."""
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def short_collections():
    """TensorFlow keeps parts of every graph, and searching those for garbage would slow each later test."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def old_python():
    if not OLD_PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("tflite-runtime 2.14 is not installed")


@pytest.fixture(autouse=True)
def own_tuning_cache(tmp_path, monkeypatch, request):
    if (
        not any(request.node.iter_markers("pi"))
        and not any(request.node.iter_markers("hub"))
        and not any(request.node.iter_markers("install"))
    ):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=FORMATS, scope="session")
def format(request):
    return request.param


@pytest.fixture
def export(tmp_path):
    """Export to a new folder; a dict of weights is first saved as .npz."""
    numbers = itertools.count()

    def export(source=None, **options):
        number = next(numbers)
        if isinstance(source, dict):
            np.savez(tmp_path / f"weights{number}.npz", **source)
            source, options = tmp_path / f"weights{number}.npz", {"heads": 4} | options
        result = attn_export.export(source, **{"out": tmp_path / f"bundle{number}"} | options)
        check_on_oldest_runtime(result)
        return result

    return export


@pytest.fixture
def deploy(export):
    return lambda *source, **options: attn_runtime.load(export(*source, **options).bundle)


@pytest.fixture(scope="session")
def shared_bundle(format, tmp_path_factory):
    """int8, 4 heads, 2 x 10 x 64, with the weights of `random_weights()`. Not to be changed."""
    folder = tmp_path_factory.mktemp("shared")
    np.savez(folder / "weights.npz", **random_weights())
    return attn_export.export(
        folder / "weights.npz", heads=4, format=format, precision="int8", out=folder / "bundle"
    ).bundle


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """Tiny language models by name. Float files, so that each token is the one that transformers picks."""
    from tests.decoders import decoder

    folder, made = tmp_path_factory.mktemp("decoders"), {}

    def bundle(name):
        if name not in made:
            format = {"llama": "tflite", "gpt2": "onnx"}[name]
            made[name] = attn_export.export(decoder(folder, name), format=format, out=folder / format).bundle
        return made[name]

    return bundle


@pytest.fixture
def bundle(shared_bundle, tmp_path):
    return shutil.copytree(shared_bundle.parent, tmp_path / "copy") / "bundle"
