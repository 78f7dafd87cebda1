"""`deploy` against a real sshd, which these tests start on loopback."""

import getpass
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import attn_export
import attn_runtime
from attn_export.boards.guest import guest_python
from attn_export.bundle.provenance import source_mark
from attn_export.commands.deployment import deployment_text
from attn_runtime import AttnError
from attn_runtime.bundle.folder import Bundle
from attn_runtime.commands.installer import copies, environment
from attn_runtime.commands.installer.protocol import marks_of
from attn_runtime.commands.installer.store import Store
from attn_runtime.device.system import Device
from tests.checkpoints import checkpoint
from tests.conftest import assert_refused, cli, contents, run
from tests.reference import random_weights

NAME = "it's $(touch pwned) `é`; a bundle"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A folder with an ssh config in which `board` is the server and `stranger` has an unknown key."""
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The board's pip has to find packages the way this computer's does.
    wanted = re.compile(r"PIP_.*|SSL_CERT_FILE|.*_CA_BUNDLE|.*_PROXY", re.IGNORECASE)
    variables = " ".join(f'"{key}={value}"' for key, value in os.environ.items() if wanted.fullmatch(key))
    settings = [
        f"ListenAddress 127.0.0.1:{port}",
        f"HostKey {folder}/host",
        f"AuthorizedKeysFile {folder}/user.pub",
    ]
    settings += [
        "PidFile none",
        "StrictModes no",
        "PasswordAuthentication no",
        f"SetEnv DEPLOY_TEST=1 {variables}",
    ]
    (folder / "sshd_config").write_text("\n".join(settings))
    (folder / "known_hosts").write_text(f"board {(folder / 'host.pub').read_text()}")
    client = [
        "Host board",
        "HostKeyAlias board",
        "Host *",
        "HostName 127.0.0.1",
        f"Port {port}",
        "BatchMode yes",
    ]
    client += [
        f"IdentityFile {folder}/user",
        "IdentitiesOnly yes",
        f"UserKnownHostsFile {folder}/known_hosts",
    ]
    (folder / "config").write_text("\n".join(client))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # its service would have made this
    with subprocess.Popen(
        ["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
    ) as sshd:
        while sshd.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        assert sshd.poll() is None, (folder / "log").read_text()
        yield folder
        sshd.terminate()


@pytest.fixture
def ssh(server, tmp_path, monkeypatch):
    """Puts an `ssh` with that config on the path. Call it with a shell filter for what is sent."""
    real, script = shutil.which("ssh"), tmp_path / "bin/ssh"
    script.parent.mkdir()
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")

    def write(before=""):
        script.write_text(f'#!/bin/sh\n{before} {real} -F {server}/config "$@"\n')
        script.chmod(0o700)

    write()
    return write


def checked_there(deployed):
    return run(deployed / "venv/bin/python", deployed / "check.pyz").stdout


@contextmanager
def program_in(folder, python=sys.executable):
    """A program with the folder's model, and a function that has it evaluate an expression."""
    script = (
        "import os, sys, attn_runtime; from pathlib import Path\n"
        "model = attn_runtime.load('.'); attn_runtime.check\n"
        "for line in sys.stdin: print(eval(line), flush=True)"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PYTHONPATH": "check.pyz"}}
    with subprocess.Popen([python, "-c", script], cwd=folder, text=True, **options) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert ask("'loaded'") == "loaded"
        yield process, ask


def placed(bundle, board):
    """The board's side of `deploy`, without an environment or a check."""
    opened, files = Bundle.open(bundle), {str(name): one for name, one in contents(bundle).items()}
    marks = [*marks_of(opened.manifest), *filter(None, [source_mark(opened)])]
    with Store.opened(board, "model") as store:
        store.require_same_source(marks)
        store.receive({name: len(one) for name, one in files.items()}, io.BytesIO(b"".join(files.values())))
        return store.switch(board / "venv", marks)


@pytest.fixture
def no_sync(monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)  # it would wait for every other test's files


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["file", "object"])
def test_a_source_updates_its_own_bundle_and_no_other(tmp_path, no_sync, kind):
    def trained(project, gain):
        (tmp_path / project).mkdir(exist_ok=True)
        source, options = tmp_path / project / "weights.npz", {"heads": 4}
        np.savez(source, **random_weights(gain=gain))
        if kind == "object":
            source, options = attn_export.SelfAttention(4, 32), {}
            source(np.ones((1, 4, 32), np.float32))
        return attn_export.export(source, format="onnx", out=tmp_path / project / "model", **options).bundle

    board = tmp_path / "pi"
    placed(trained("a", 1), board)
    placed(trained("a", 2), board)
    with pytest.raises(AttnError, match="--replace"):
        placed(trained("b", 1.5), board)
    assert (board / "model/model.onnx").read_bytes() == (tmp_path / "a/model/model.onnx").read_bytes()
    assert not any(bytes(tmp_path) in one for one in contents(board / "model").values())


def test_a_running_program_keeps_its_folder_and_loses_no_file(shared_bundle, tmp_path, no_sync):
    board = tmp_path / "pi"
    deployed, kept = board / "model", board / ".attn/copies/model"
    placed(shared_bundle, board)
    (deployed / "logs").mkdir()
    (deployed / "state").write_text("first")
    with program_in(deployed) as (process, ask):
        for _ in range(3):
            (running,) = placed(shared_bundle, board)
            assert f"process {process.pid}" in running
        assert len(list(kept.iterdir())) == 2
        assert ask("Path('state').read_text(), attn_runtime.check('.').passed") == "('first', True)"
        ask("[Path(name).write_text('second') for name in ('logs/today', 'late', 'next')]")
        ask("os.replace('next', 'state')")
        assert (deployed / "logs/today").read_text() == "second"
    assert placed(shared_bundle, board) == []
    assert len(list(kept.iterdir())) == 1
    assert {(deployed / name).read_text() for name in ("logs/today", "late", "state")} == {"second"}
    assert [path.read_text() for path in deployed.glob("state.older-*")] == ["first"]


def test_a_model_that_a_hidden_program_has_loaded_keeps_its_copy(
    shared_bundle, tmp_path, no_sync, monkeypatch
):
    monkeypatch.setattr(copies, "programs_in", lambda folder: [])  # as root's processes are to a user
    placed(shared_bundle, tmp_path)
    model, copy = attn_runtime.load(tmp_path / "model"), (tmp_path / "model").resolve()
    assert placed(shared_bundle, tmp_path) == ["another user's program"]
    assert (copy / model.variant.file).exists()


@pytest.mark.install
def test_a_python_too_old_for_our_pip_is_refused_at_once(ssh, shared_bundle, tmp_path):
    # It says that it is 3.9, and like Debian's without python3-venv it has no ensurepip.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['ensurepip'] = None; sys.version_info = (3, 9, 2, 'final', 0)"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys._base_executable} "$@"\n')
    python.chmod(0o700)
    with pytest.raises(AttnError, match="sudo apt install python3-venv"):
        attn_export.deploy(shared_bundle, "board", folder=str(tmp_path / "pi"), python=str(python))
    assert not (tmp_path / "pi").exists()


@pytest.mark.install
def test_deploying_again_and_again(ssh, export, tmp_path):
    def trained(**changes):
        np.savez(tmp_path / "weights.npz", **random_weights(**changes))
        return export(tmp_path / "weights.npz", heads=4, precision="int8", out=tmp_path / NAME).bundle

    bundle, there = trained(), tmp_path / "pi $HOME"
    deployed, flags = there / NAME, ("--dir", there, "--python", sys._base_executable, "--seconds", 0.1)
    first = cli("deploy", bundle, f"{getpass.getuser()}@board", *flags)
    assert first.returncode == 0, first.stderr
    assert all(phrase in first.stdout for phrase in ("PASS", "p50 ms", "ai-edge-litert"))
    assert "Installing ai-edge-litert" in first.stderr
    assert checked_there(deployed).startswith("PASS")
    assert not (Path.home() / "pwned").exists()
    board = json.loads(next((bundle / "timings").iterdir()).read_text())["board"]
    assert f"<td>{board}, " in attn_export.write_report(bundle).read_text()

    (deployed / "mine.py").write_text("the user's")
    earlier = (deployed / "model.tflite").read_bytes()
    trained(gain=1)
    assert (
        f"<td>{board}, " not in attn_export.write_report(bundle).read_text()
    )  # those times are the old file's
    ssh(before="head -c -2000 |")
    assert_refused(cli("deploy", bundle, "board", *flags), "connection closed")
    assert (deployed / "model.tflite").read_bytes() == earlier
    assert checked_there(deployed).startswith("PASS")

    ssh()
    again = cli("deploy", bundle, "board", "--json", *flags)
    assert json.loads(again.stdout)["folder"] == str(deployed)
    assert "Installing" not in again.stderr
    assert (deployed / "model.tflite").read_bytes() == (bundle / "model.tflite").read_bytes() != earlier
    assert (deployed / "mine.py").read_text() == "the user's"
    assert len(list(there.rglob("model.tflite"))) == 1

    other = export(d_model=32, out=tmp_path / "other" / NAME).bundle
    before, options = (
        contents(deployed),
        {"folder": str(there), "python": sys._base_executable, "seconds": 0.1},
    )
    with pytest.raises(AttnError, match=r"same source.*--replace"):
        attn_export.deploy(other, "board", **options)
    assert contents(deployed) == before
    with program_in(deployed, deployed / "venv/bin/python") as (process, ask):
        result = attn_export.deploy(other, "board", replace=True, **options)
        assert f"(process {process.pid}). Restart" in deployment_text(result)
        assert ask("attn_runtime.verify.device_check.check_model(model).passed") == "True"
    assert attn_export.deploy(bundle, "board", replace=True, **options).running == ()
    assert len(list(there.rglob("model.tflite"))) == 1

    # An interpreter that halves its answers stands for a board with a wrong kernel.
    (site,) = deployed.glob("venv/lib/*/site-packages")
    with (site / "ai_edge_litert/interpreter.py").open("a") as file:
        file.write(
            "\n_right = SignatureRunner.__call__\n"
            "SignatureRunner.__call__ = lambda *a, **k: {n: v / 2 for n, v in _right(*a, **k).items()}\n"
            "_get = Interpreter.get_tensor\nInterpreter.get_tensor = lambda *a, **k: _get(*a, **k) / 2\n"
        )
    copy = deployed.resolve()
    failed = cli("deploy", bundle, "board", *flags)
    assert (failed.returncode, failed.stdout[:4], deployed.resolve()) == (1, "FAIL", copy)


@pytest.mark.install
def test_what_stops_a_deploy(ssh, export, tmp_path):
    bundle, there = export(random_weights()).bundle, tmp_path / "pi"
    (there / bundle.name).mkdir(parents=True)
    for host, python, message in (
        ("stranger", "python3", "Host key verification failed"),
        ("board", "no such; python", "--python"),
        ("board", sys._base_executable, "`deploy` did not make it"),
    ):
        with pytest.raises(AttnError, match=message):
            attn_export.deploy(bundle, host, folder=str(there), python=python)
    assert [path.name for path in there.rglob("*")] == [bundle.name]


@pytest.mark.install
def test_deploying_text_to_an_emulated_pi(ssh, export, tmp_path):
    bundle = export(checkpoint(tmp_path, "bert-reranker"), precision="int8", seq_len=16).bundle
    with guest_python("pi4", "bookworm", []) as python:
        # A venv's link to this script must be its own sys.executable, and pip needs the environment.
        python.write_text(python.read_text().replace("env -i", "env").replace(f"-0 {python}", '-0 "$0"'))
        python.write_text(re.sub(r"PYTHONPATH=\S+", "", python.read_text()))
        result = attn_export.deploy(
            bundle, "board", folder=str(tmp_path / "pi"), python=str(python), seconds=0.1
        )
        assert (result.passed, result.check.core, result.bench.emulated) == (True, "Cortex-A72", True)
        deployed = Path(result.folder)
        ranked = run(
            deployed / "venv/bin/python", deployed / "check.pyz", "run", "--query", "a", "--text", "the cat"
        )
    assert ranked.stdout.endswith("the cat\n"), ranked.stderr


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "pi@a b", "a;b", ""])
def test_a_host_is_never_an_option_or_a_command(shared_bundle, host):
    with pytest.raises(AttnError, match="expected USER@HOST"):
        attn_export.deploy(shared_bundle, host)


def test_the_interpreter_suits_the_board(shared_bundle, tmp_path, monkeypatch):
    old_pi = Device("Pi 4", "Cortex-A72", False, "aarch64", 32, "2.36", "3.11.2")
    monkeypatch.setattr(environment.system, "describe", lambda: old_pi)
    monkeypatch.setattr(environment, "_environment", lambda folder, *rest: folder)
    bundle = Bundle.open(shared_bundle)
    if bundle.manifest.format == "tflite":
        assert environment.find_or_create(bundle, None, tmp_path)[0] == "tflite-runtime"
    else:
        with pytest.raises(AttnError, match="onnxruntime: no wheel for 32-bit"):
            environment.find_or_create(bundle, None, tmp_path)
