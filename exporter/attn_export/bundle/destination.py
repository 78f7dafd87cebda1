"""Where a bundle goes, and what it may replace there."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from attn_export.bundle.provenance import Origin, has_source
from attn_export.options import Options
from attn_runtime.bundle.folder import MAX_MANIFEST_BYTES
from attn_runtime.bundle.manifest import CHECKER_FILE, HEADER_FILE, MANIFEST_FILE, REPORT_FILE, TOKENIZER_FILE
from attn_runtime.errors import AttnError

if TYPE_CHECKING:
    from attn_export.model.original import Original

WORKSPACE = ".attn-export-partial-"
_MARKS = {
    REPORT_FILE: b'<p class="note">Exported by attn-export ',
    HEADER_FILE: b"/* An integer-only model for TFLite Micro, written by attn-export ",
}
_NOT_THE_USERS = (WORKSPACE, "lost+found")  # an empty file system has the second


def is_ours(path: Path, kind: str) -> bool:
    """Whether `report` or `header` wrote it. `kind` is that file's usual name."""
    return path.is_file() and _MARKS[kind] in path.read_bytes()


def require_ours(path: Path, kind: str) -> None:
    if os.path.lexists(path) and not is_ours(path, kind):
        raise AttnError(f"{path} was not written by attn-export, so it is kept. Move it first.")


def our_files(folder: Path) -> set[str]:
    """The files in a folder that an export, `report` or `header` wrote. Any other is the user's."""
    try:
        with (folder / MANIFEST_FILE).open("rb") as file:
            listed = set(json.loads(file.read(MAX_MANIFEST_BYTES))["files"])
    except OSError, ValueError, LookupError, TypeError:
        return set()
    if CHECKER_FILE not in listed:
        return set()
    listed |= {name for name in _MARKS if is_ours(folder / name, name)}
    return {path.name for path in folder.iterdir()} & {MANIFEST_FILE, *listed}


@dataclass(frozen=True)
class Destination:
    path: Path
    origin: Origin
    is_named: bool  # by --out, which allows replacing another source's bundle

    def require_free(self, names: Collection[str]) -> None:
        """Refuse, unless files of these names can be written without losing anything of the user's."""
        path = self.path
        if Path.cwd().is_relative_to(path.resolve()):
            raise AttnError(
                f"--out is {path}, which holds the current folder. Name a folder for the bundle alone."
            )
        if not path.exists():
            return
        present = {one.name for one in path.iterdir()} if path.is_dir() else {path.name}
        ours = our_files(path)
        theirs = {name for name in present - ours if not name.startswith(_NOT_THE_USERS)}
        if theirs and not ours:
            raise AttnError(
                f"--out is {path}, which {'holds other files' if path.is_dir() else 'is a file'}; expected a "
                "new folder, an empty one or an earlier bundle. Nothing was changed. "
                f"Try {path.parent / (path.name + '-bundle')}."
            )
        if clashes := sorted(theirs.intersection(names)):
            raise AttnError(
                f"{path / clashes[0]} is not part of the bundle there, and the new one needs its name. "
                "Nothing was changed. Move that file, or choose another --out."
            )
        if ours and not self.is_named and not has_source(path, self.origin):
            raise AttnError(
                f"{path} holds the bundle of another source. Nothing was changed. "
                f"Choose a new folder with --out, or replace that bundle with --out {path}."
            )


def destination_for(options: Options, origin: Origin, original: Original) -> Destination:
    plain = re.sub(r"[^\w.-]+", "-", original.name).strip(".-") or "model"
    path = Path(options.out or Path("models") / f"{plain}-{options.format}-{options.precision}")
    destination = Destination(path, origin, bool(options.out))
    model = f"model.{options.format}"
    destination.require_free([model, TOKENIZER_FILE] if original.tokenizer else [model])
    return destination
