"""One entry to both formats. Each one's tools take a second or two to import, so only one is loaded."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

from attn_export.integer.attention import IntegerLayer
from attn_export.lowering.sites import Plan, Site
from attn_export.original import Original
from attn_export.recipe import Recipe


def convert(format: str, original: Original, sites: Sequence[Site], plan: Plan, recipe: Recipe) -> bytes:
    return bytes(import_module(f"attn_export.formats.{format}").convert(original, sites, plan, recipe))


def write_integer(format: str, original: Original, layer: IntegerLayer) -> bytes:
    return bytes(import_module(f"attn_export.integer.{format}").write(layer, original.signature))
