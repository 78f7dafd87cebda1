"""Arrays and text in files. Nothing here unpickles."""

from __future__ import annotations

import io
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from attn_runtime.errors import AttnError, first_line

Array = NDArray[Any]
Arrays = dict[str, Array]

MAX_LINE_CHARACTERS = 1_000_000


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Explain a failure to read a NumPy file."""
    try:
        yield
    except AttnError:
        raise
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds pickled objects, or is not a NumPy file" if pickled else first_line(error)
        raise AttnError(
            f"cannot read {path}: {cause}. Expected plain numeric arrays; "
            "save them with numpy.save or numpy.savez."
        ) from None


def read_arrays(path: Path) -> Array | Arrays:
    with reading(path):
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return loaded["arr_0"] if loaded.files == ["arr_0"] else dict(loaded)  # NumPy's name for no name


def _write_npz(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes names as keywords, so it cannot write an array called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    _write_npz(buffer, arrays)
    return buffer.getvalue()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that it is either whole or as it was."""
    if not path.parent.is_dir():
        raise AttnError(f"cannot write {path}: the folder {path.parent} does not exist. Create it first.")
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write every array to a .npz file, or the first to a .npy file."""
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
        else:
            _write_npz(file, arrays)


def _utf8(source: Path | None, is_by_line: bool, newline: str | None = None) -> Iterator[str]:
    """A text file, or standard input, as its lines or in one piece. Neither may be longer than the limit."""
    name, advice = source or "standard input", "Save it as UTF-8."
    try:
        with open(source or 0, encoding="utf-8-sig", newline=newline, closefd=bool(source)) as file:
            read = partial(file.readline if is_by_line else file.read, MAX_LINE_CHARACTERS + 1)
            for number, text in enumerate(iter(read, "") if is_by_line else [read()], 1):
                place = f"{name}, line {number}," if is_by_line else name
                if "\0" in text:
                    raise AttnError(f"{place} has NUL bytes, as UTF-16 does. {advice}")
                if len(text) > MAX_LINE_CHARACTERS:
                    raise AttnError(f"{place} is over {MAX_LINE_CHARACTERS} characters, the limit. Split it.")
                yield text
    except UnicodeDecodeError as error:
        raise AttnError(f"{name} is not UTF-8 text ({error.reason}). {advice}") from None


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 text file, blank ones too."""
    return (line.strip() for line in _utf8(path, is_by_line=True))


def read_text(source: Path | None, newline: str | None = None) -> str:
    """All of a UTF-8 text file, or with None of standard input. `newline` is as for `open`."""
    (text,) = _utf8(source, is_by_line=False, newline=newline)
    if not text.strip():
        raise AttnError(f"{source or 'standard input'} is empty; expected a text.")
    return text
