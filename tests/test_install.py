"""The project as others get it: installed outside the checkout, and by following the README."""

import re
import sys

import pytest

from tests.conftest import OLD_PYTHON, ROOT, needs_old_python, run

pytestmark = pytest.mark.install

UV = ROOT / ".venv-uv/bin/uv"


def succeed(*words, **keywords):
    process = run(*words, **keywords)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def environment(folder, *requirements, python=sys.executable):
    succeed(UV, "venv", "--python", python, folder)
    succeed(UV, "pip", "install", "--no-config", "--python", folder, *requirements)
    return folder / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, origin):
    exporter, runtime = f"git+file://{ROOT}", f"attn-runtime[litert] @ git+file://{ROOT}#subdirectory=runtime"
    if origin == "wheel":
        for project in (ROOT, ROOT / "runtime"):
            succeed(UV, "build", "--wheel", "--out-dir", tmp_path, project)
        exporter, runtime = (
            next(tmp_path.glob("attn_export*.whl")),
            f"{next(tmp_path.glob('attn_runtime*.whl'))}[litert]",
        )
    heavy, light = environment(tmp_path / "exporter", exporter), environment(tmp_path / "runtime", runtime)
    succeed(heavy / "attn-export", "tflite", "--int8", "--out", "bundle", cwd=tmp_path)
    assert succeed(light / "attn-runtime", "check", "bundle", cwd=tmp_path).startswith("PASS")
    assert ": works" in succeed(light / "attn-runtime", "doctor", cwd=tmp_path)
    assert run(light / "python", "-c", "import tensorflow").returncode == 1
    assert len(list(tmp_path.glob("exporter/lib/*/site-packages/attn_*/py.typed"))) == 2
    assert list(tmp_path.glob("exporter/lib/*/site-packages/attn_export/commands/report/*.jinja"))


def test_the_checker_on_python_3_9(tmp_path, shared_bundle, format):
    found = run(UV, "python", "find", "--no-project", "3.9").stdout.strip() or next(
        map(str, (ROOT.home() / ".pyenv/versions").glob("3.9*/bin/python")), None
    )
    if not found:
        pytest.skip("Python 3.9 is not installed")
    packages = ["tflite-runtime", "numpy==1.23.5"] if format == "tflite" else ["onnxruntime"]
    python = environment(tmp_path / "old", *packages, python=found) / "python"
    assert succeed(python, shared_bundle / "check.pyz").startswith("PASS")
    assert ": works" in succeed(python, shared_bundle / "check.pyz", "doctor")
    assert "now loads" in succeed(
        python, shared_bundle / "check.pyz", "tune", "--seconds", 0.01, env={"HOME": str(tmp_path)}
    )


def test_the_exporter_resolves_for_64_bit_pi_os():
    platform = [
        "--python-version",
        (ROOT / ".python-version").read_text().strip(),
        "--python-platform",
        "aarch64-manylinux_2_36",
        "--only-binary",
        ":all:",
    ]
    assert "tensorflow==" in succeed(
        UV, "pip", "compile", "--no-config", "--extra", "hub", *platform, ROOT / "pyproject.toml"
    )


def test_the_readme_in_a_fresh_clone(tmp_path):
    succeed("git", "clone", ROOT, tmp_path / "clone")
    blocks = re.findall(r"```(sh|py)\n(.*?)```", (tmp_path / "clone/README.md").read_text(), re.DOTALL)
    script = "\n".join(
        code if kind == "sh" else f"(cd models; python - <<'END'\n{code}END\n)" for kind, code in blocks
    )
    # This suite is not started from inside itself, so `make test` only lists its tests here.
    script = "export PYTEST_ADDOPTS=--collect-only\n" + script
    assert "PASS  int8 on tflite-runtime, emulated Cortex-A72" in succeed(
        "bash", "-ec", script, cwd=tmp_path / "clone"
    )


@needs_old_python
@pytest.mark.parametrize("release", ["1.17.3", "1.18.1", "1.21.1"])
def test_older_onnxruntimes(export, tmp_path, release):
    python = environment(tmp_path / "old", f"onnxruntime=={release}", "numpy<2", python=OLD_PYTHON) / "python"
    for options in (
        {"precision": "int8", "padding_mask": True, "attention_weights": False},
        {"precision": "int4"},
    ):
        assert succeed(python, export(format="onnx", d_model=64, **options).bundle / "check.pyz").startswith(
            "PASS"
        )
