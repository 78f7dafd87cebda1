"""Start the child, ask it, and end it."""

import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from attn_export.sources.keras2.messages import receive, send
from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError


class Keras2Process:
    """`close` ends the child, as does losing this object. If this process is killed, it leaves by itself."""

    def __init__(self, label: str) -> None:
        self.label, stack = label, ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = {"TF_USE_LEGACY_KERAS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        ours, theirs = Pipe()
        self._connection = stack.enter_context(ours)
        command = [sys.executable, "-P", "-m", f"{__package__}.child"]
        with theirs, (self.folder / "log").open("wb") as log:
            self.child = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=log, stderr=log, env=os.environ | settings
            )
        stack.callback(self.child.wait)
        stack.callback(self.child.kill)

    def ask(self, method: str, arrays: Sequence[Any] = (), **settings: Any) -> tuple[Any, list[Array]]:
        """Call a method of `child.Judge`."""
        try:
            send(self._connection, {"method": method, "settings": settings}, arrays)
            reply, results = receive(self._connection)
        except EOFError, OSError:
            last = (self.folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise AttnError(
                f"tf-keras, which judges {self.label}, ended with status {self.child.wait()}: {last[:300]}"
            ) from None
        if "error" in reply:
            raise AttnError(f"{self.label} is from Keras 2, so tf-keras is its judge, and {reply['error']}")
        return reply["value"], results
