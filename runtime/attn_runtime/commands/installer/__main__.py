"""Read a job and a bundle from stdin, set them up, and report on stdout."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from attn_runtime.bundle.folder import Bundle
from attn_runtime.commands.installer import environment
from attn_runtime.commands.installer.protocol import Job, send
from attn_runtime.commands.installer.store import Store
from attn_runtime.device import child
from attn_runtime.errors import AttnError


def _command(python: Path, *words: object) -> Any:
    # This runtime came from the exporter. The bundle's own check.pyz is code that may come from anyone.
    command = [python, environment.HOME, *words, "--json"]
    process = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", check=False)
    if not process.stdout:
        raise AttnError(f"`{words[0]}` stopped: {child.cause_of_death(process)}")
    return json.loads(process.stdout)


def install(job: Job) -> dict[str, Any]:
    environment.require_pip(job.pip_needs)
    with Store.opened(Path(job.folder).expanduser().absolute(), job.name) as store:
        if not job.replace:
            store.require_same_source(job.marks)
        received = store.receive(job.sizes, sys.stdin.buffer)
        bundle = Bundle.open(received)
        for name in bundle.manifest.files:
            bundle.verify(name)
        runtime, venv = environment.suiting(bundle, job.runtime, store.environments)
        python, chosen = (
            venv / "bin/python",
            ("--runtime", runtime, "--variant", bundle.manifest.variant(None).name),
        )
        send(progress="Checking")
        check = _command(python, "check", received, *chosen)
        if not check["passed"]:
            return {"check": check}
        send(progress="Timing")
        bench = _command(python, "bench", received, *chosen, "--seconds", job.seconds)
        running = store.switch(venv, job.marks)
        return {"check": check, "bench": bench, "folder": str(store.link), "running": running}


if __name__ == "__main__":
    try:
        send(result=install(Job(**json.loads(sys.stdin.buffer.readline()))))
    except (AttnError, OSError) as error:
        send(error=str(error))
