"""The exporter's side of `deploy`, and its result."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from attn_export.bundle.provenance import source_mark
from attn_export.bundle.result import size_text
from attn_export.commands.ssh import pip_needs, run_installer
from attn_export.progress import Progress
from attn_runtime.arrays import replacing
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import CHECKER_FILE, MANIFEST_FILE
from attn_runtime.commands import display
from attn_runtime.commands.benchmark import MAX_SECONDS, BenchResult
from attn_runtime.commands.installer.protocol import Job, marks_of
from attn_runtime.errors import AttnError
from attn_runtime.verify.device_check import CheckResult
from attn_runtime.verify.parity import Parity

DEFAULT_FOLDER = "attn-bundles"
TIMINGS_FOLDER = "timings"  # in the bundle; `report` reads it


@dataclass(frozen=True)
class Deployment:
    passed: bool
    host: str
    check: CheckResult
    # The rest are None if the check failed. An earlier copy then stays in place.
    bench: BenchResult | None = None
    folder: str | None = None  # on the board
    timings: Path | None = None  # on this computer; also None if the bundle's folder is read-only
    running: tuple[str, ...] = ()  # programs on the board that use an earlier copy until they are restarted


def deploy(
    bundle: str | os.PathLike[str],
    host: str,
    *,
    folder: str = DEFAULT_FOLDER,
    python: str = "python3",
    runtime: str | None = None,
    seconds: float = 2.0,
    replace: bool = False,
    progress: bool = False,
) -> Deployment:
    """Copy a bundle to `folder` on `host` with the system's ssh, and set up, check and time it there.

    It updates a bundle of the same name and source. One of another source is refused, unless `replace`.
    """
    opened, reporter = Bundle.open(bundle), Progress(progress)
    manifest, allowed = opened.manifest, opened.manifest.variant(None).runtimes
    if runtime not in (None, *allowed):
        raise AttnError(f"--runtime is {runtime}; this bundle runs on {' or '.join(allowed)}.")
    if not 0 < seconds <= MAX_SECONDS:
        raise AttnError(f"got {seconds} seconds; expected more than 0 and at most {MAX_SECONDS}.")
    manifest_bytes = (opened.path / MANIFEST_FILE).read_bytes()
    sizes = {MANIFEST_FILE: len(manifest_bytes)} | {name: len(opened.read(name)) for name in manifest.files}
    name = Path(os.path.abspath(opened.path)).name.lstrip(".") or "bundle"  # noqa: PTH100 (a link keeps its name)

    marks = marks_of(manifest)
    if mark := source_mark(opened):
        marks.append(mark)
    job = Job(folder, name, sizes, runtime, seconds, marks, replace, pip_needs())

    def pieces() -> Iterator[bytes]:
        yield json.dumps(asdict(job)).encode() + b"\n"
        yield manifest_bytes
        yield from map(opened.read, manifest.files)

    reporter.say(f"Copying {size_text(sum(sizes.values()))} to {host}")
    result = run_installer(host, python, pieces(), reporter.say)
    check = CheckResult(**result["check"] | {"parity": Parity.from_dict(result["check"]["parity"])})
    if not check.passed:
        return Deployment(False, host, check)
    bench = BenchResult.from_dict(result["bench"])
    running = tuple(result["running"])
    return Deployment(True, host, check, bench, result["folder"], _saved(opened, bench), running)


def _saved(bundle: Bundle, bench: BenchResult) -> Path | None:
    # Named for the board and not the host, since a bundle may be shared.
    name = re.sub(r"\W+", "-", f"{bench.board} {bench.core} {bench.runtime}").strip("-").lower()[:200]
    path = bundle.path / TIMINGS_FOLDER / f"{name}.json"
    try:
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(asdict(bench), indent=1).encode())
    except OSError:
        return None
    return path


def deployment_text(result: Deployment) -> str:
    if result.bench is None:
        kept = f"Nothing was deployed. Any earlier copy on {result.host} stays."
        return f"{display.check_text(result.check)}\n\n{kept}"
    lines = [
        display.check_text(result.check),
        display.bench_text(result.bench),
        f"\nDeployed to {result.folder} on {result.host}. There:",
        f"  cd {shlex.quote(str(result.folder))}",
        f"  venv/bin/python {CHECKER_FILE} run --help",
        f"  PYTHONPATH={CHECKER_FILE} venv/bin/python your_script.py    # import attn_runtime",
        f"The timings are in {result.timings}, and `attn-export report` shows them."
        if result.timings
        else "The timings were not saved, as the bundle's folder cannot be written to.",
    ]
    if result.running:
        lines.append(
            f"\nStill using the earlier copy: {', '.join(result.running)}. Restart a program to give it the "
            "new model. In a shell, `cd` to the folder again first."
        )
    return "\n".join(lines)
