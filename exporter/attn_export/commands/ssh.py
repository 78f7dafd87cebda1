"""One ssh connection, which carries the runtime, the job and the bundle, so a password is asked for once."""

import io
import json
import re
import shlex
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from attn_export.boards.checker import checker_bytes
from attn_runtime.commands.installer.protocol import MARK
from attn_runtime.errors import AttnError

# One line with no single quotes, so that any login shell passes it on. Its argument is the zip's size.
_BOOTSTRAP = (
    "import runpy, sys, tempfile; "
    'sys.version_info < (3, 9) and sys.exit("Python 3.9 or later is needed"); '
    'file = tempfile.NamedTemporaryFile(suffix=".pyz"); '
    "file.write(sys.stdin.buffer.read(int(sys.argv[1]))); file.flush(); sys.path[0] = file.name; "
    'runpy.run_module("attn_runtime.commands.installer", run_name="__main__")'
)
_SSH_FAILED, _NOT_FOUND = 255, 127


def pip_needs() -> list[int]:
    """The oldest Python that runs the pip that we send."""
    return [int(part) for part in re.findall(r"\d+", metadata.metadata("pip")["Requires-Python"])[:2]]


def _installer() -> bytes:
    """The runtime, and pip for a Python that has none."""
    buffer, package = io.BytesIO(checker_bytes()), Path(str(metadata.distribution("pip").locate_file("pip")))
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(package.rglob("*")):
            if "__pycache__" not in path.parts and path.suffix != ".exe":
                archive.write(path, path.relative_to(package.parent))
    return buffer.getvalue()


def run_installer(host: str, python: str, pieces: Iterable[bytes], say: Callable[[str], None]) -> Any:
    """Run the board's side on `pieces`, and return its result."""
    if not re.fullmatch(r"\w[\w.@:%+\[\]/-]*", host):
        raise AttnError(f"the host is {host!r}; expected USER@HOST, or a name from your ssh config.")
    if shutil.which("ssh") is None:
        raise AttnError(
            "deploying needs the `ssh` command, which is not installed. Install OpenSSH's client."
        )
    installer = _installer()
    remote = shlex.join([python, "-c", _BOOTSTRAP, str(len(installer))])
    said: dict[str, Any] = {}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            ["ssh", "-T", "--", host, remote], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as ssh,
    ):
        assert ssh.stdin and ssh.stdout
        try:
            with suppress(BrokenPipeError), ssh.stdin:  # the other side has stopped, and says why below
                ssh.stdin.write(installer)
                ssh.stdin.writelines(pieces)
            for line in ssh.stdout:
                if line.startswith(MARK.encode()):
                    with suppress(ValueError):  # the connection broke in the middle of the line
                        said = json.loads(line[len(MARK) :])
                        if "progress" in said:
                            say(said["progress"])
        except BaseException:
            ssh.terminate()
            raise
        status = ssh.wait()
        log.seek(0)
        cause = (
            " ".join(log.read().decode(errors="replace").strip().splitlines()[-3:]) or f"exit status {status}"
        )
    if "result" in said:
        return said["result"]
    if "error" in said:
        raise AttnError(f"on {host}: {said['error']}")
    advice = {
        _SSH_FAILED: f"Check that `ssh {host}` logs in, and deploy again.",
        _NOT_FOUND: "Name the board's Python with --python.",
    }
    raise AttnError(
        f"deploying to {host} stopped: {cause.rstrip('.')}. {advice.get(status, 'Deploy again.')}"
    )
