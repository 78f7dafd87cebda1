"""Where a bundle came from. The bundle gets the source's name; its path stays on this computer."""

import hashlib
import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from attn_export.options import Options
from attn_export.sources.names import kind_of
from attn_export.validation.score import Score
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


def _cached(bundle: Bundle, suffix: str) -> Path:
    """Where this computer keeps a bundle's source paths (.json), its mark (.mark) and its score (.score)."""
    identity = repr((bundle.manifest.source, sorted(bundle.manifest.files.items())))
    return cache_folder("attn-export") / "sources" / (_digest(identity) + suffix)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def remember(bundle: Bundle, origin: Origin) -> None:
    """A Python object has no path, so its mark is made of the bundle's folder and the model's shapes."""
    signature = bundle.manifest.signature
    shapes = [spec.shape for spec in (*signature.inputs, *signature.outputs)]
    place = str(origin.path) if origin.path else (str(bundle.path), shapes)
    identity = platform.node(), origin.shared.kind, str(origin.shared.options["layer"]), place
    with suppress(AttnError, OSError):  # with no cache, there are still --source and --replace
        _cached(bundle, ".mark").parent.mkdir(parents=True, exist_ok=True)
        _cached(bundle, ".mark").write_text(_digest(repr(identity)))
        if origin.path:  # the relative path still holds when the project's folder moves
            _cached(bundle, ".json").write_text(
                json.dumps([os.path.relpath(origin.path, bundle.path), place])
            )


def remember_score(folder: Path, score: Score | None) -> None:
    """For the report. It tells of the user's labelled data, so it stays out of the bundle."""
    with suppress(AttnError, OSError):
        file = _cached(Bundle.open(folder), ".score")
        if score:
            file.write_text(json.dumps(asdict(score)))
        else:
            file.unlink()


def recorded_score(bundle: Bundle) -> Score | None:
    with suppress(AttnError, OSError, ValueError):
        return Score.from_dict(json.loads(_cached(bundle, ".score").read_bytes()))
    return None


def source_mark(bundle: Bundle) -> str | None:
    """A digest of where the source is, if it was exported here. By it `deploy` knows a later export."""
    with suppress(AttnError, OSError):
        if bundle.manifest.source.kind != "hub":  # its id is in the manifest
            return _cached(bundle, ".mark").read_text()
    return None


def _known_paths(bundle: Bundle) -> list[Path]:
    try:
        places = json.loads(_cached(bundle, ".json").read_bytes())
    except OSError, ValueError:  # an old manifest may hold the source's path, relative to the bundle
        location = bundle.manifest.source.location or ""
        places = [] if Path(location).name == location else [location]
    return [Path(os.path.normpath(bundle.path.absolute() / place)) for place in places]


def has_source(folder: Path, origin: Origin) -> bool:
    """Whether the bundle in a folder came from the same source, which may have been trained further since."""
    with suppress(AttnError):  # a damaged manifest cannot say
        bundle = Bundle.open(folder)
        old, new = bundle.manifest.source, origin.shared
        if old.kind == new.kind and str(old.options["layer"]) == str(new.options["layer"]):
            if new.kind in ("standard", "hub"):
                return old.location == new.location
            paths = _known_paths(bundle)
            return origin.path in paths if paths else old.fingerprint == new.fingerprint
    return False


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
        inside = bundle.path.absolute()
        nearby = (folder / Path(location).name for folder in (inside, *inside.parents[:2]))
        for path in (*_known_paths(bundle), *nearby):
            if path.exists() and kind_of(path) == kind:
                return path
    found = f"{location} is gone" if location else "it was exported from Python code"
    raise AttnError(f"the original of {bundle.path} is needed, and {found}. Name it with --source.")
