"""One entry to both formats."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from attn_export.lowering.sites import Plan, Site
from attn_export.original import Original


def convert(format: str, original: Original, sites: Sequence[Site], plan: Plan) -> bytes:
    # Each format's tools take a second or two to import, so only the one in use is loaded.
    return bytes(importlib.import_module(f"attn_export.formats.{format}").convert(original, sites, plan))
