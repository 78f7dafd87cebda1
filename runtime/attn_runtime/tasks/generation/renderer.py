"""Ask the sandbox's process. It starts with the first request, and is replaced after anything unusual."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import weakref
from importlib.util import find_spec
from typing import Any

from attn_runtime.arrays import MAX_LINE_CHARACTERS
from attn_runtime.device import child
from attn_runtime.device.files import anonymous_file
from attn_runtime.device.locks import SafeLock
from attn_runtime.errors import AttnError, first_line

RENDER_SECONDS = 5.0
# The child finds this package, which may be in check.pyz, and jinja2 where this process does.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; import attn_runtime.tasks.generation.sandbox as it; it.main()"
)


def _end(process: subprocess.Popen[bytes], log: Any, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy must leave its parent's alone
        process.kill()
        process.communicate()
        log.close()


class _Process:
    def __init__(self) -> None:
        self._log, self._owner = anonymous_file("attn-template"), os.getpid()
        words, pipe = [sys.executable, "-c", _START, *sys.path], subprocess.PIPE
        # In a session of its own, so that Ctrl-C does not reach it.
        self._process = subprocess.Popen(
            words, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True
        )
        weakref.finalize(self, _end, self._process, self._log, self._owner)

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, line: str) -> bytes:
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()
            if reply := process.stdout.readline():
                return reply
        except BrokenPipeError:
            pass
        status = process.wait()
        self._log.seek(0)
        ended = subprocess.CompletedProcess((), status, "", self._log.read().decode(errors="replace"))
        cause = (
            f"it ran for over {RENDER_SECONDS:g} s"
            if "Timeout (" in ended.stderr
            else child.cause_of_death(ended)
        )
        raise AttnError(f"the chat template did not finish: {cause}. Write the prompt as a string instead.")


class Renderer:
    def __init__(self) -> None:
        self._idle: _Process | None = None
        self._lock = SafeLock()

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            line = json.dumps({**request, "seconds": RENDER_SECONDS, "characters": MAX_LINE_CHARACTERS})
        except (TypeError, ValueError) as error:
            raise AttnError(
                f"the messages hold more than plain data ({first_line(error)}). Leave that out."
            ) from None
        reply: dict[str, Any] = json.loads(self._lock.run(self._ask, line))
        if "error" in reply:
            raise AttnError(reply["error"])
        return reply

    def _ask(self, line: str) -> bytes:
        # It is put back last, so an interrupted request's reply never goes to the next.
        process, self._idle = self._idle, None
        if not (process and process.is_usable):
            if not (find_spec("jinja2") and find_spec("markupsafe")):
                raise AttnError("chat needs the jinja2 package. Run `pip install jinja2`.")
            process = _Process()
        reply = process.ask(line)
        self._idle = process
        return reply
