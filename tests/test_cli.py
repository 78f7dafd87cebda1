import json
import os
import resource
import shutil
import sys

import numpy as np
import pytest

import attn_runtime
from tests.checkpoints import checkpoint
from tests.conftest import assert_refused, cli, run
from tests.reference import normal

WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None; from attn_export.cli import main; main()"


def light_cli(*words, **keywords):
    """The command with TensorFlow made unimportable and memory capped at 1 GiB."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    return run(sys.executable, "-c", WITHOUT_TENSORFLOW, *words, preexec_fn=cap, **keywords)


def test_the_main_job_is_quiet_and_says_what_to_do_next(tmp_path, format):
    process = cli(format, "--int8", cwd=tmp_path)
    assert process.returncode == 0
    assert process.stderr.splitlines() == [
        "Reading the source",
        "Tracing the model",
        "Calibrating",
        "Running the original",
        "Planning int8",
        "Converting",
        "Verifying",
        "Timing",
    ]
    for phrase in (
        "untrained",
        "This file:  1.",
        "In float32: 4.2",
        "PASS",
        "(synthetic)",
        "99% of the multiply-adds",
        f"python3 self-attention-{format}-int8/check.pyz",
    ):
        assert phrase in process.stdout
    assert json.loads(
        light_cli("check", f"models/self-attention-{format}-int8", "--json", cwd=tmp_path).stdout
    )["passed"]


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"model_type": "t5"}, "model type 't5'"),
        ({"architectures": ["ModernBertForMultipleChoice"]}, "class ModernBertForMultipleChoice"),
        ({"layer_types": ["full_attention"]}, "for each of its 3 blocks"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope scaling 'yarn'"),
        ({"num_hidden_layers": 10**9}, "at most 1024"),
    ],
)
def test_a_checkpoint_is_refused_from_its_config_without_tensorflow(tmp_path, config, phrase):
    folder = checkpoint(tmp_path, "modernbert-labels", **config)
    (folder / "model.safetensors").unlink()
    assert_refused(light_cli("tflite", folder), phrase)


def test_help_version_and_completion_need_no_tensorflow():
    assert "--calibration" in light_cli("tflite", "--help").stdout
    assert light_cli("--version").stdout == f"attn-export {attn_runtime.__version__}\n"
    asking = {"_ATTN_EXPORT_COMPLETE": "complete_bash", "COMP_WORDS": "attn-export tfl", "COMP_CWORD": "1"}
    assert light_cli(env=os.environ | asking).stdout == "tflite\n"


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--heads 7 --d-model 512", "7 heads do not divide the width 512"),
        ("--heads 7", "7 heads do not divide the width 512"),
        ("--int8 --fp16", "one precision"),
        ("--seq-len 16,x", "--seq-len is '16,x'"),
        ("--min-snr nan", "--min-snr"),
        ("--integer-only", "needs --calibration"),
        ("--target pi4", "Add --int8"),
        ("--bogus", "--bogus"),
        ("gone.keras", "does not exist"),
        ("--calibration gone.npy", "does not exist"),
        ("--seq-len 16385", "1 to 16384"),
        (f"--seq-len {','.join(map(str, range(1, 18)))}", "the limit is 16"),
        ("--batch 4097", "1 to 4096"),
        ("--d-model 8200", "1 to 8192"),
        ("--seq-len 16000", "the limit is 1 GiB"),
    ],
)
def test_bad_arguments_are_refused_before_any_heavy_work(words, phrase, tmp_path):
    assert_refused(light_cli("tflite", *words.split(), cwd=tmp_path), phrase)
    assert not list(tmp_path.iterdir())


def test_files_past_their_limits_are_refused_before_any_heavy_work(tmp_path, bundle, format):
    def sparse(path, size):
        with path.open("ab") as file:
            file.truncate(size)
        return path

    (tmp_path / "line.txt").write_text("short\n" + "a" * 1_000_001)
    with (tmp_path / "wide.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2, 1 << 20, 512)}
        )
    assert_refused(light_cli("tflite", "--calibration", tmp_path / "line.txt"), "line 2, is over")
    assert_refused(light_cli("tflite", "--calibration", tmp_path / "wide.npy"), "the limit is")
    assert_refused(light_cli("tflite", sparse(tmp_path / "w.npz", 9 << 30)), "the limit is")
    assert_refused(light_cli("inspect", sparse(tmp_path / "m.onnx", 3 << 30)), "neither format allows")
    for name in (f"model.{format}", "manifest.json"):
        sparse(bundle / name, 3 << 30)
        assert_refused(light_cli("check", bundle), name, "the limit is")


def test_emulation_says_what_to_install(bundle):
    assert_refused(
        light_cli("check", bundle, "--emulate", "pi4", env=os.environ | {"PATH": ""}),
        "apt-get install qemu-user-static mmdebstrap",
    )


def test_an_unproved_pi5_recipe_is_not_used(export, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    result = export(d_model=32, precision="int8", target="pi5")
    assert [model.name for model in result.models] == ["int8"]
    assert "not proved on a Pi 5" in result.notes[0]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_no_command_opens_a_network_connection(tmp_path):
    np.save(tmp_path / "x.npy", normal(4, 10, 32))
    tool, light = f"{sys.executable} -m attn_export", f"{sys.executable} -m attn_runtime"
    commands = [
        f"{tool} onnx {checkpoint(tmp_path, 'bert-mean')} --seq-len 8 --out text",
        f"{light} run text --text cat",
    ]
    commands += [
        f"{tool} tflite --int8 --d-model 32 --out b",
        f"{tool} check b --data x.npy",
        f"{tool} inspect b",
        f"{tool} report text",
    ]
    commands += [
        f"{light} doctor",
        f"{light} tune text --seconds 0.01",
        f"{light} bench b --seconds 0.01",
        f"{sys.executable} text/check.pyz",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    tracer = ["strace", "--seccomp-bpf", "-f", "-e", "trace=connect,sendto,sendmsg,execve", "-o", "trace"]
    process = run(*tracer, "sh", "-c", " && ".join(commands), cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stderr
    trace = (tmp_path / "trace").read_text()
    assert trace.count("execve(") > len(commands)
    assert "AF_INET" not in trace
