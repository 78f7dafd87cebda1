"""Record where a bundle came from, so that its original can be built again."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from attn_export.options import Options
from attn_export.sources.naming import kind_of
from attn_runtime.bundle import Bundle
from attn_runtime.errors import AttnError

_SHAPING_OPTIONS = ("heads", "d_model", "seed", "layer", "padding_mask", "causal")
_FILE_KINDS = ("archive", "keras", "folder")


def describe_source(source: Any, options: Options, description: str, destination: Path) -> dict[str, Any]:
    kind = kind_of(source)
    # Relative, so that it still holds when the project's folder moves.
    location = (
        os.path.relpath(source, destination) if kind in _FILE_KINDS else source if kind == "hub" else None
    )
    shaping = {name: getattr(options, name) for name in _SHAPING_OPTIONS}
    return {"description": description, "kind": kind, "location": location, "options": shaping}


def recorded_options(bundle: Bundle, **more: Any) -> Options:
    manifest, signature = bundle.manifest, bundle.manifest.signature
    return Options(
        format=manifest.format,
        batch=signature.batch,
        seq_len=None if signature.lengths == (0,) else signature.lengths,
        attention_weights=any(spec.name == "attention_weights" for spec in signature.outputs),
        **{name: manifest.source["options"][name] for name in _SHAPING_OPTIONS},
        **more,
    )


def recorded_source(bundle: Bundle) -> Any:
    """The source that the manifest names. It is never code: a bundle must not be able to run any."""
    kind, location = bundle.manifest.source["kind"], bundle.manifest.source["location"]
    if kind == "standard":
        return None
    if kind in _FILE_KINDS:
        location = os.path.normpath(bundle.path.absolute() / location)
    if (kind == "hub" or (kind in _FILE_KINDS and Path(location).exists())) and kind_of(location) == kind:
        return location
    found = f"{location} is gone" if location else "it was exported from Python code"
    raise AttnError(f"the original of {bundle.path} is needed, and {found}. Name it with --source.")
