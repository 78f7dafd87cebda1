"""What the two sides say to each other. Names travel here as data, and never in a command."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from attn_runtime.bundle.manifest import Manifest

MARK = "attn-deploy "  # a login script may print too


@dataclass(frozen=True)
class Job:
    """One line of JSON, followed by the contents of the files."""

    folder: str
    name: str
    sizes: dict[str, int]
    runtime: str | None
    seconds: float
    marks: list[str]  # two bundles that share one have the same source
    replace: bool  # also a bundle of another source
    pip_needs: list[int] | None  # the oldest Python for the pip that came along, if one did


def marks_of(manifest: Manifest) -> list[str]:
    """Those that a bundle itself shows: its model files, its original's weights, and an id on the hub."""
    source = manifest.source
    marks = [manifest.files[variant.file] for variant in manifest.variants]
    if source.fingerprint:
        marks.append(source.fingerprint)
    if source.kind == "hub":
        marks.append(f"{source.location} {source.options.get('layer')}")
    return marks


def send(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)
