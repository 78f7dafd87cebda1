"""Read a job and a bundle from stdin, set them up, and report on stdout."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from attn_runtime.bundle.folder import Bundle
from attn_runtime.commands.installer import environment
from attn_runtime.commands.installer.protocol import Job, send
from attn_runtime.commands.installer.store import Store
from attn_runtime.errors import AttnError


def install(job: Job) -> dict[str, Any]:
    environment.require_pip(job.pip_needs)
    with Store.opened(Path(job.folder).expanduser().absolute(), job.name) as store:
        if not job.replace:
            store.require_same_source(job.marks)
        received = store.receive(job.sizes, sys.stdin.buffer)
        bundle = Bundle.open(received)
        for name in bundle.manifest.files:
            bundle.verify(name)
        runtime, venv = environment.find_or_create(bundle, job.runtime, store.environments)
        chosen = "--runtime", runtime, "--variant", bundle.manifest.variant(None).name
        send(progress="Checking")
        check = environment.command(venv, "check", received, *chosen)
        if not check["passed"]:
            return {"check": check}
        send(progress="Timing")
        bench = environment.command(venv, "bench", received, *chosen, "--seconds", job.seconds)
        running = store.switch(venv, job.marks)
        return {"check": check, "bench": bench, "folder": str(store.link), "running": running}


if __name__ == "__main__":
    try:
        send(result=install(Job(**json.loads(sys.stdin.buffer.readline()))))
    except (AttnError, OSError) as error:
        send(error=str(error))
