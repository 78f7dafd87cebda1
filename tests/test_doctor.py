import json
import os
import subprocess
import sys
from dataclasses import replace

from attn_runtime.commands import doctor
from attn_runtime.device import child
from attn_runtime.device.system import Device
from attn_runtime.interpreters import runtimes
from tests.conftest import OLD_PYTHON, needs_old_python, run, runtime_cli

PI4 = Device("Raspberry Pi 4", "Cortex-A72", False, "aarch64", 64, "2.36", "3.11.2")


def findings(here=PI4):
    return {finding.runtime: finding for finding in doctor.diagnose(here).interpreters}


def test_it_runs_a_model_on_each_installed_interpreter():
    found = json.loads(runtime_cli("doctor", "--json").stdout)
    assert {one["runtime"] for one in found["interpreters"] if one["works"]} == {
        "ai-edge-litert",
        "onnxruntime",
    }


@needs_old_python
def test_it_works_from_the_checker(shared_bundle):
    assert "2.14.0: works" in run(OLD_PYTHON, shared_bundle / "check.pyz", "doctor").stdout


def test_an_interpreter_that_dies_of_sigill(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGILL)")
    process = runtime_cli("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "died of SIGILL: this build uses instructions that the" in process.stdout
    assert "pip install --upgrade --force-reinstall onnxruntime" in process.stdout


def test_tflite_runtime_under_numpy_2(monkeypatch):
    monkeypatch.setattr(runtimes, "is_installed", lambda runtime: True)
    monkeypatch.setattr(child, "run_module", lambda *words, timeout: subprocess.CompletedProcess(words, 0))
    found = findings()["tflite-runtime"]
    assert (found.works, found.fix) == (False, f"{sys.executable} -m pip install tflite-runtime 'numpy<2'")


def test_install_commands_suit_the_system(monkeypatch):
    monkeypatch.setattr(runtimes, "is_installed", lambda runtime: False)
    assert findings()["tflite-runtime"].fix.endswith("pip install tflite-runtime 'numpy<2'")
    assert "no wheel for Python 3.13" in findings(replace(PI4, python="3.13.5"))["tflite-runtime"].status
    mixed = replace(PI4, pointer_bits=32)
    assert "The kernel is 64-bit but Python is 32-bit" in doctor.diagnose(mixed).notes[0]
    assert [name for name, found in findings(mixed).items() if found.fix] == ["tflite-runtime"]
    assert findings(mixed)["tflite-runtime"].fix.endswith("-m pip install --no-deps tflite-runtime")
    assert "linux32" not in findings(mixed)["tflite-runtime"].fix
    assert "Install 64-bit Raspberry Pi OS" in doctor.diagnose(replace(mixed, python="3.13.5")).notes[0]


def test_no_advice_runs_debians_own_pip(monkeypatch):
    monkeypatch.setattr(sys, "prefix", sys.base_prefix)
    monkeypatch.setattr(doctor.system, "has_ensurepip", lambda: False)
    monkeypatch.setattr(child, "run_module", lambda *words, timeout: subprocess.CompletedProcess(words, -4))
    for is_installed in (False, True):
        monkeypatch.setattr(runtimes, "is_installed", lambda runtime, answer=is_installed: answer)
        for found in findings().values():
            assert found.fix.startswith("sudo apt update && sudo apt install python3-venv && python3 -m venv")
