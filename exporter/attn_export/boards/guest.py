"""Run Python, and a bundle's check, on an emulated Pi."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from attn_export.boards import sysroot
from attn_export.boards.checker import checker_bytes
from attn_export.boards.systems import BOARDS, SYSTEMS, System
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import Variant
from attn_runtime.device import child
from attn_runtime.errors import BAD_INPUT, INTERNAL_ERROR, AttnError
from attn_runtime.interpreters import runtimes
from attn_runtime.verify.device_check import CheckResult
from attn_runtime.verify.parity import Parity


def requirements_for(runtime: str, system: System) -> list[str]:
    return [runtime] if system.is_32_bit else shlex.split(runtimes.pip_arguments(runtime))


@contextmanager
def guest_python(
    board_name: str, system_name: str, requirements: Sequence[str], qemu: Sequence[str] = ()
) -> Iterator[Path]:
    """A script that stands for the Pi's `python3`, with these packages installed."""
    board, system = BOARDS[board_name], SYSTEMS[system_name]
    qemu = qemu or [sysroot.require_program("qemu-arm-static" if system.is_32_bit else "qemu-aarch64-static")]
    root, site = sysroot.root_of(system), sysroot.site_of(system, requirements)
    with tempfile.TemporaryDirectory() as scratch:
        prefix, script = Path(scratch) / "prefix", Path(scratch) / "python3"
        sysroot.describe_board(prefix, board, system)
        for name in ("lib", "usr", "etc"):
            (prefix / name).symlink_to(root / name if (root / name).exists() else root / "usr" / name)
        libraries = ":".join(
            str(path) for name in ("blas", "lapack") for path in root.glob(f"usr/lib/*/{name}")
        )
        variables = {
            "PYTHONHOME": root / "usr",
            "PYTHONPATH": f"{site}:{root}/usr/lib/python3/dist-packages",
            "PYTHONNOUSERSITE": 1,
            "LD_LIBRARY_PATH": libraries,
            "XDG_CACHE_HOME": scratch,
        }
        command = ["env", "-i", *(f"{name}={value}" for name, value in variables.items()), *qemu]
        # With -0 the script is sys.executable, so the guest's own child processes are emulated too.
        cpu = "cortex-a7" if system.is_32_bit else board.cpu
        command += [
            "-cpu",
            cpu,
            "-L",
            str(prefix),
            "-0",
            str(script),
            f"{root}/usr/bin/python{system.python}",
        ]
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        script.chmod(0o700)
        yield script


def check_emulated(
    path: Path, board: str, system_name: str, runtime: str | None, variant: str | None
) -> list[CheckResult]:
    """Check the bundle on one interpreter, or on each that suits both it and the system."""
    chosen, system = Bundle.open(path).manifest.variant(variant), SYSTEMS[system_name]
    usable = [name for name in chosen.runtimes if name in system.runtimes and runtime in (None, name)]
    if not usable:
        raise AttnError(
            f"{chosen.file} needs {' or '.join(chosen.runtimes)}; "
            f"{system.title} has {', '.join(system.runtimes)}"
            f"{f', and --runtime is {runtime}' if runtime else ''}. Choose another --os or --runtime."
        )
    return [_check_on(path, board, system_name, name, chosen) for name in usable]


def _check_on(path: Path, board: str, system_name: str, runtime: str, variant: Variant) -> CheckResult:
    system, title = SYSTEMS[system_name], BOARDS[board].title
    with guest_python(board, system_name, requirements_for(runtime, system)) as python:
        # The checker is built afresh: the one in the bundle is code, and may come from anyone.
        checker = python.with_name("check.pyz")
        checker.write_bytes(checker_bytes())
        words = ["check", str(path.absolute()), "--json", "--runtime", runtime, "--variant", variant.name]
        process = subprocess.run([python, checker, *words], capture_output=True, text=True, check=False)
    if process.returncode in (BAD_INPUT, INTERNAL_ERROR):
        raise AttnError(f"on the emulated {title}: {child.cause_of_death(process)}")
    if not process.stdout:
        crash = Parity(failures=(f"the interpreter crashed ({child.cause_of_death(process)})",))
        return CheckResult(
            False, variant.name, runtime, f"emulated {title}", variant.min_snr, "none", crash, {}
        )
    fields = json.loads(process.stdout)
    core, parity = f"emulated {fields['core']}, {system.title}", Parity.from_dict(fields["parity"])
    return CheckResult(**fields | {"core": core, "parity": parity})
