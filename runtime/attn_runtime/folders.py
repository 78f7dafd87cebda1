"""The files of a user's folder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

MAX_NAMED = 20


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """With those of subfolders, linked ones too, in order of name. Hidden files are left out."""
    if folder.resolve() in above:  # a link back up
        return
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "__MACOSX"))]
    # A link to a file that is gone stays, so that reading it says so. Opening a pipe would wait for ever.
    yield from (path for path in visible if path.is_file() or not path.exists())
    for path in filter(Path.is_dir, visible):
        yield from files_under(path, (*above, folder.resolve()))


def left_out(files: Sequence[Path], wanted: str) -> str:
    more = f", and {len(files) - MAX_NAMED} more" if files[MAX_NAMED:] else ""
    names = ", ".join(map(str, files[:MAX_NAMED]))
    return f"{len(files)} file(s) were left out, as they are not {wanted}: {names}{more}."
