"""Remember which variant won `tune` on this device. Bundles stay unchanged and may be read-only."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from attn_runtime.arrays import replacing
from attn_runtime.bundle.folder import Bundle
from attn_runtime.device import system
from attn_runtime.interpreters import runtimes


class Choice(NamedTuple):
    variant: str
    runtime: str | None
    threads: int


def _file(bundle: Bundle) -> Path:
    # An SD card moves between boards, so the key covers the processor as well as the model files.
    installed = [name for name in runtimes.MODULES if runtimes.is_installed(name)]
    key = repr((bundle.manifest.files, system.describe(), system.default_threads(), installed))
    return system.cache_folder("attn-runtime") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def remember(bundle: Bundle, choice: Choice) -> None:
    file = _file(bundle)
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as stream:
        stream.write(json.dumps(choice._asdict()).encode())


def recall(bundle: Bundle) -> Choice | None:
    try:
        return Choice(**json.loads(_file(bundle).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None  # never tuned here; the default variant is right everywhere
