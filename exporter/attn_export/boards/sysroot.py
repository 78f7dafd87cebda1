"""Build, once, the files that an emulated Pi needs: Debian's Python, the wheels, and a CPU description."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from attn_export.boards.systems import Board, System
from attn_runtime.console import terminal
from attn_runtime.device.system import cache_folder
from attn_runtime.errors import AttnError

_CORES = 4


def require_program(name: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise AttnError(
            f"emulating a Pi needs {name}, which is not installed. "
            "On Debian or Ubuntu, run: sudo apt-get install "
            "qemu-user-static mmdebstrap debian-archive-keyring"
        )
    return found


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """A folder of the cache. It appears whole or not at all, even if two processes build it at once."""
    folder = cache_folder("attn-export") / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = Path(scratch) / name
            built.mkdir()
            build(built)
            try:
                built.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder


def _run(what: str, command: Sequence[str]) -> None:
    print(f"Downloading {what} for the emulated Pi (first use only)", file=terminal(), flush=True)
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        said = " ".join(process.stderr.strip().splitlines()[-3:])
        raise AttnError(f"could not fetch {what}: {said} Check the connection, and try again.")


def root_of(system: System) -> Path:
    def build(folder: Path) -> None:
        packages = [f"python{system.python}", "libstdc++6"]
        if system.is_32_bit:  # PyPI has no numpy for it
            packages += ["python3-numpy", "libatomic1"]
        options = [
            "--variant=extract",
            "--mode=chrootless",
            f"--arch={system.architecture}",
            f"--include={','.join(packages)}",
        ]
        _run(system.title, [require_program("mmdebstrap"), *options, system.suite, str(folder)])

    return cached(f"{system.suite}-{system.architecture}", build)


def site_of(system: System, requirements: Sequence[str]) -> Path:
    def build(folder: Path) -> None:
        # pip takes a platform's tags literally, so every glibc that the system satisfies is listed.
        _, _, newest, machine = system.wheels.split("_", 3)
        tags = [
            f"manylinux2014_{machine}",
            *(f"manylinux_2_{minor}_{machine}" for minor in range(17, int(newest) + 1)),
        ]
        command = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", f"--target={folder}"]
        command += [f"--python-version={system.python}", *(f"--platform={tag}" for tag in tags)]
        if system.is_32_bit:  # its numpy comes from Debian
            command.append("--no-deps")
        _run(f"{', '.join(requirements)} for {system.title}", [*command, *requirements])

    key = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    return cached(
        f"site-{system.suite}-{system.architecture}-{key}", build if requirements else lambda folder: None
    )


def describe_board(prefix: Path, board: Board, system: System) -> None:
    """Without a Pi-like /proc and /sys, the interpreters read the host's and can crash."""
    features = (
        "half thumb fastmult vfp edsp neon vfpv3 tls vfpv4 idiva idivt"
        if system.is_32_bit
        else board.features
    )
    fields = (
        f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: {7 if system.is_32_bit else 8}\n"
    )
    fields += f"CPU variant\t: 0x0\nCPU part\t: {board.part}\nCPU revision\t: 1\n\n"
    processors = "".join(f"processor\t: {core}\n{fields}" for core in range(_CORES))
    every, cpus = f"0-{_CORES - 1}", "sys/devices/system/cpu"
    files = {"proc/cpuinfo": f"{processors}Model\t\t: {board.title} (emulated)"}
    files |= {f"{cpus}/{name}": every for name in ("possible", "present", "online")}
    for core in range(_CORES):
        topology = dict.fromkeys(("core_siblings_list", "cluster_cpus_list", "package_cpus_list"), every)
        topology |= {"physical_package_id": "0", "core_id": str(core)}
        files |= {f"{cpus}/cpu{core}/topology/{name}": text for name, text in topology.items()}
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text + "\n")
