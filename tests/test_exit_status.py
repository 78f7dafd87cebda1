"""Whatever the surroundings, exit status 1 means a parity failure and nothing else."""

import os
import shlex
import signal
import sys

import pytest

from attn_runtime.device import system
from tests.conftest import OLD_PYTHON, needs_old_python, run

COMMANDS = pytest.mark.parametrize("package", ["attn_export", "attn_runtime"])
FAULTY = """
import os, sys, importlib, attn_runtime.model
def fault(*arguments):
    os.write(2, b"a library's last words")
    {}
attn_runtime.model.Model.run = fault
sys.exit(importlib.import_module(sys.argv.pop(1) + ".cli").main())
"""


@COMMANDS
@pytest.mark.parametrize(
    "surroundings", ["{} >&-", "{} 2>&-", "{} <&- >&- 2>&-", "{} | true", "{} --help | true"]
)
def test_closed_streams(shared_bundle, package, surroundings):
    command = shlex.join([sys.executable, "-m", package, "check", str(shared_bundle)])
    process = run("bash", "-o", "pipefail", "-c", surroundings.format(command))
    assert (process.returncode, process.stderr) == (0, "")


def test_ascii_output(bundle):
    folder = bundle.rename(bundle.with_name("café"))
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = run(sys.executable, "-m", "attn_export", "inspect", folder, env=ascii_only)
    assert (process.returncode, "caf\\xe9" in process.stdout) == (0, True)


def test_no_home_folder(shared_bundle):
    script = (
        "import pwd, sys; pwd.getpwuid = {}.__getitem__; from attn_runtime.cli import main; sys.exit(main())"
    )
    assert run(sys.executable, "-c", script, "check", shared_bundle, env={}).returncode == 0
    tuning = run(sys.executable, "-c", script, "tune", shared_bundle, "--seconds", 0.01, env={})
    assert (tuning.returncode, "Set HOME" in tuning.stderr) == (2, True)


@COMMANDS
@pytest.mark.parametrize("fault", ["raise KeyError('x')", "raise EOFError", "sys.exit(1)"])
def test_an_internal_error_shows_the_log(shared_bundle, package, fault):
    process = run(sys.executable, "-c", FAULTY.format(fault), package, "check", shared_bundle)
    assert process.returncode == 3
    assert "a library's last words" in process.stderr
    assert "Traceback" not in process.stderr


@COMMANDS
def test_verbose_and_ctrl_c(shared_bundle, package):
    verbose = run(sys.executable, "-c", FAULTY.format("1 / 0"), package, "check", shared_bundle, "--verbose")
    assert "Traceback" in verbose.stderr
    stopped = run(
        sys.executable, "-c", FAULTY.format("raise KeyboardInterrupt"), package, "check", shared_bundle
    )
    assert (stopped.returncode, stopped.stderr) == (128 + signal.SIGINT, "")


FORK = """
import os, sys, numpy
sys.path.insert(0, sys.argv[1] + "/check.pyz")
import attn_runtime
model, x = attn_runtime.load(sys.argv[1], threads=2), numpy.random.rand(2, 64, 256)
expected = model.run(x)["output"]
for uses_it in (True, False):
    if not os.fork():
        sys.exit(uses_it and not numpy.array_equal(model.run(x)["output"], expected))
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
@needs_old_python
def test_a_forked_worker(export, format):
    bundle = export(format=format, precision="int8", d_model=256, seq_len=64).bundle
    for python in (OLD_PYTHON, sys.executable):
        assert run(python, "-c", FORK, bundle, timeout=30).returncode == 0


def test_loading_without_proc_or_sysconf_as_on_windows(shared_bundle, monkeypatch):
    import attn_runtime

    monkeypatch.setattr(system, "_proc_fields", lambda path: {})
    monkeypatch.delattr(os, "sysconf")
    assert attn_runtime.check(shared_bundle).passed
