"""A virtual environment that runs a bundle on this board, made without root.

Each set of packages has its own, and a finished one is never changed: an earlier bundle may be using it.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from attn_runtime.bundle.folder import Bundle
from attn_runtime.commands import doctor
from attn_runtime.commands.installer.protocol import send
from attn_runtime.device import child, system
from attn_runtime.device.system import Device
from attn_runtime.errors import AttnError

HOME = Path(__file__).parents[3]  # the zip file that the exporter sent; it holds pip too
_READY = "ready"


def require_pip(sent_needs: list[int] | None) -> None:
    if not system.has_ensurepip() and (sent_needs is None or list(sys.version_info[:2]) < sent_needs):
        raise AttnError(
            f"Python {platform.python_version()} has no pip for a new environment, and cannot use this "
            f"computer's. On the board, run `{doctor.apt_command(['python3-venv'])}`, and deploy again."
        )


def find_or_create(bundle: Bundle, wanted: str | None, folder: Path) -> tuple[str, Path]:
    """The first of the bundle's interpreters that installs and works here, and its environment."""
    here, problems = system.describe(), []
    extras = bundle.manifest.task.preprocessor.packages
    for runtime in [wanted] if wanted else bundle.manifest.variant(None).runtimes:
        try:
            if reason := doctor.missing_wheel(runtime, here):
                raise AttnError(reason)
            return runtime, _environment(folder, runtime, extras, here)
        except AttnError as error:
            problems.append(f"{runtime}: {error}")
    raise AttnError(
        f"no interpreter for this bundle can be set up. {'; '.join(problems)}. "
        "The board needs to reach PyPI, and 32-bit systems run only TFLite bundles."
    )


def _run(*words: object, **variables: str) -> None:
    if (process := child.run(words, env={**os.environ, **variables})).returncode:
        raise AttnError(child.cause_of_death(process))


def command(venv: Path, *words: object) -> Any:
    """What a command of the runtime prints as JSON, whatever its verdict."""
    # This runtime came from the exporter. The bundle's own check.pyz is code that may come from anyone.
    process = child.run([venv / "bin/python", HOME, *words, "--json"])
    if not process.stdout:
        raise AttnError(f"`{words[0]}` stopped: {child.cause_of_death(process)}")
    return json.loads(process.stdout)


def _environment(folder: Path, runtime: str, extras: tuple[str, ...], here: Device) -> Path:
    key = repr((extras, sys.version_info[:2], sys.base_prefix, here.machine, here.pointer_bits))
    venv = folder / f"{runtime}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    if not (venv / _READY).exists():
        send(progress=f"Installing {', '.join((runtime, *extras))}")
        shutil.rmtree(venv, ignore_errors=True)
        _install(venv, runtime, extras, here)
        finding = next(one for one in command(venv, "doctor")["interpreters"] if one["runtime"] == runtime)
        if not finding["works"]:
            raise AttnError(finding["status"])
        os.sync()
        (venv / _READY).touch()
    return venv


def _install(venv: Path, runtime: str, extras: tuple[str, ...], here: Device) -> None:
    is_32_bit = here.pointer_bits == 32
    if is_32_bit:
        needed = [] if find_spec("numpy") else list(doctor.APT_32_BIT)
        if "pillow" in extras and not find_spec("PIL"):
            needed.append("python3-pil")
        if needed:
            raise AttnError(f"PyPI lacks some 32-bit wheels, so first run `{doctor.apt_command(needed)}`")
    has_pip, options = system.has_ensurepip(), []
    if is_32_bit:
        options.append("--system-site-packages")
    if not has_pip:
        options.append("--without-pip")
    _run(sys.executable, "-m", "venv", *options, venv)
    pip = [venv / "bin/python", "-m", "pip", "install", "--no-compile", "--only-binary=:all:"]
    pip += ["--no-input", "--disable-pip-version-check"]
    variables = {"PYTHONPATH": "" if has_pip else str(HOME)}
    _run(*pip, *shlex.split(doctor.pip_arguments(runtime, here)), **variables)
    if extras:  # tokenizers would bring the hub's client, which a board has no use for
        _run(*pip, "--no-deps", *extras, **variables)
