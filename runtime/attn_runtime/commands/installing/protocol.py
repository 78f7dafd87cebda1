"""What the two sides say to each other. Names travel here as data, and never in a command."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

MARK = "attn-deploy "  # a login script may print too


@dataclass(frozen=True)
class Job:
    """One line of JSON, followed by the contents of the files."""

    folder: str
    name: str
    sizes: dict[str, int]
    runtime: str | None
    seconds: float


def send(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)
