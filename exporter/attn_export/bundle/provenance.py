"""Where a bundle came from. The bundle gets the source's name; its path stays on this computer."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from attn_export.options import Options
from attn_export.sources.names import kind_of
from attn_runtime.arrays import replacing
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import Source
from attn_runtime.device.system import cache_folder
from attn_runtime.errors import AttnError

if TYPE_CHECKING:
    from attn_export.model.original import Original

_SHAPING_OPTIONS = ("heads", "d_model", "seed", "layer", "padding_mask", "causal", "standard_attention")
_FILE_KINDS = ("archive", "keras", "folder")


@dataclass(frozen=True)
class Origin:
    shared: Source  # what the manifest says
    path: Path | None  # absolute; for `file.py:name`, with the name


def origin_of(source: Any, options: Options, original: Original) -> Origin:
    kind, digest = kind_of(source), hashlib.sha256()
    for variable in original.root.weights:
        digest.update(np.ascontiguousarray(variable).data)
    path = Path(os.path.abspath(source)) if kind in (*_FILE_KINDS, "python") else None  # noqa: PTH100
    location = source if kind == "hub" else path.name if path and kind in _FILE_KINDS else None
    shaping = {name: getattr(options, name) for name in _SHAPING_OPTIONS}
    return Origin(Source(original.description, kind, location, shaping, digest.hexdigest()[:32]), path)


def _note_of(bundle: Bundle) -> Path:
    identity = repr((bundle.manifest.source, sorted(bundle.manifest.files.items())))
    return (
        cache_folder("attn-export") / "sources" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    )


def remember(bundle: Bundle, origin: Origin) -> None:
    notes = {".mark": _mark(bundle, origin)}
    if origin.path:  # the relative path still holds when the project's folder moves
        notes[".json"] = json.dumps([os.path.relpath(origin.path, bundle.path), str(origin.path)])
    with suppress(AttnError, OSError):  # with no cache, there are still --source and --replace
        _note_of(bundle).parent.mkdir(parents=True, exist_ok=True)
        for suffix, text in notes.items():
            with replacing(_note_of(bundle).with_suffix(suffix)) as file:
                file.write(text.encode())


def _mark(bundle: Bundle, origin: Origin) -> str:
    """A digest of where the source is. An object is nowhere, so its bundle's folder and shapes stand in."""
    signature = bundle.manifest.signature
    shapes = [spec.shape for spec in (*signature.inputs, *signature.outputs)]
    place = str(origin.path) if origin.path else (str(bundle.path), shapes)
    identity = platform.node(), origin.shared.kind, str(origin.shared.options["layer"]), place
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def source_mark(bundle: Bundle) -> str | None:
    """What this bundle shares with later exports of its source, if it was exported on this computer."""
    if bundle.manifest.source.kind == "hub":  # its id says
        return None
    try:
        return _note_of(bundle).with_suffix(".mark").read_text()
    except (AttnError, OSError):
        return None


def _known_paths(bundle: Bundle) -> list[Path]:
    try:
        places = json.loads(_note_of(bundle).read_bytes())
    except (OSError, ValueError):
        location = bundle.manifest.source.location or ""
        places = [location] * (Path(location).name != location)  # a path from the bundle, if it is one
    return [Path(os.path.normpath(bundle.path.absolute() / place)) for place in places]


def has_source(bundle: Bundle, origin: Origin) -> bool:
    """Whether an earlier bundle came from the same source, which may have been trained further since."""
    old, new = bundle.manifest.source, origin.shared
    if old.kind != new.kind or str(old.options["layer"]) != str(new.options["layer"]):
        return False
    if new.kind in ("standard", "hub"):
        return old.location == new.location
    paths = _known_paths(bundle)
    return origin.path in paths if paths else old.fingerprint == new.fingerprint


def recorded_options(bundle: Bundle, **more: Any) -> Options:
    manifest, signature = bundle.manifest, bundle.manifest.signature
    return Options(
        format=manifest.format,
        batch=signature.batch,
        seq_len=signature.lengths if signature.axes else None,
        stream=signature.only_streams,  # nothing else about an original depends on it
        attention_weights=any(spec.name == "attention_weights" for spec in signature.outputs),
        **{name: value for name, value in manifest.source.options.items() if name in _SHAPING_OPTIONS} | more,
    )


def recorded_source(bundle: Bundle) -> Any:
    """The source that a bundle came from. It is never code: a bundle must not be able to run any."""
    kind, location = bundle.manifest.source.kind, bundle.manifest.source.location
    if kind == "standard":
        return None
    if location and kind == "hub" and kind_of(location) == kind:
        return location
    if location and kind in _FILE_KINDS:
        nearby = (
            folder / Path(location).name for folder in (bundle.path / "manifest").absolute().parents[:3]
        )
        for path in (*_known_paths(bundle), *nearby):
            if path.exists() and kind_of(path) == kind:
                return path
    found = f"{location} is gone" if location else "it was exported from Python code"
    raise AttnError(f"the original of {bundle.path} is needed, and {found}. Name it with --source.")
