"""Open the user's data as a stream of pieces, in memory that does not grow with its size."""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from attn_export.data import texts
from attn_export.data.columns import Record, texts_of
from attn_export.data.targets import ClassFolder, Item, Positional, Weighted, by_piece
from attn_export.options import MAX_LENGTH
from attn_runtime import folders
from attn_runtime.arrays import Array, reading
from attn_runtime.errors import AttnError
from attn_runtime.tasks import images
from attn_runtime.tasks.speech import audio

PIECE_BYTES = 4 << 20
MAX_SAMPLE_BYTES = 1 << 30


@dataclass
class Data:
    """Each piece is a string, a pair of strings, an image, an array, a dict of arrays, or a `Path`.

    A path is an image's or a recording's. Arrays may or may not have a batch axis.
    """

    label: str
    first: Any
    items: Iterator[Item]  # starts with `first`, and can be read once
    notes: list[str] = field(default_factory=list)  # on what was read and left out; complete once all is read
    is_table: bool = False
    last: tuple[int, Item] = (0, Item(None))  # the piece that was read last, and its number

    @property
    def pieces(self) -> Iterator[Any]:
        for self.last in enumerate(self.items, 1):  # noqa: B020
            yield self.last[1].piece

    @property
    def is_text(self) -> bool:
        return isinstance(self.first, str | tuple)

    @property
    def is_images(self) -> bool:
        return _is_image(self.first) and not self.is_audio

    @property
    def is_audio(self) -> bool:
        return isinstance(self.first, os.PathLike) and str(self.first).lower().endswith(audio.SUFFIXES)

    def first_array(self, name: str) -> Array | None:
        """A look at one input, for sources that take their shapes from the data."""
        found = self.first.get(name) if isinstance(self.first, dict) else self.first
        return found if isinstance(found, np.ndarray) else None


def open_data(given: Any, column: str | Sequence[str] | None = None, label: str = "the data") -> Data:
    """`column` names the one that holds a table's texts, or the two of a pair."""
    asked = [column] if isinstance(column, str) else list(map(str, column or ()))
    if asked[2:]:
        raise AttnError(f"--column names {len(asked)} columns; expected one, or the two of a pair.")
    notes: list[str] = []
    targets = None
    if isinstance(given, tuple) and len(given) in (2, 3) and (_is_batch(given[0]) or _are_inputs(*given[:2])):
        given, targets = _inputs_and_targets(given)
    if (
        hasattr(given, "columns") and hasattr(given, "to_dict") and np.asarray(given[:1]).dtype.kind == "O"
    ):  # pandas
        given = given.to_dict("list")
    if isinstance(given, str | os.PathLike):
        label, items = str(given), _from_path(Path(given), asked, notes)
    elif isinstance(given, Mapping) or hasattr(given, "shape"):
        items = _items_in(given, targets)
    elif isinstance(given, Iterable):
        each = repeat(None) if targets is None else by_piece(targets, len(given))  # type: ignore[arg-type]
        items = chain.from_iterable(map(_items_in, given, each, strict=False))
    else:
        raise AttnError(f"{label} is a {type(given).__name__}; expected a path, an array or an iterable.")
    first = next(items, None)
    is_table = first is not None and isinstance(first.piece, Record)
    if first and is_table:
        items = texts_of(chain([first], items), asked, label, notes)
        first = next(items, None)
    if first is None:
        raise AttnError(f"{label} holds no samples. Give at least a few dozen typical inputs.")
    return Data(label, first.piece, chain([first], items), notes, is_table)


def require_table(column: object, *opened: Data | None) -> None:
    """One of the datasets has to be what --column is for."""
    if column and not any(data and data.is_table for data in opened):
        names = " and ".join(data.label for data in opened if data)
        found = f"{names} is neither" if names else "no --calibration or --validation data was given"
        raise AttnError(f"--column is for a table or for records of text, and {found}. Leave it out.")


def _is_batch(value: Any) -> bool:
    return isinstance(value, list | Mapping) or hasattr(value, "shape")


def _are_inputs(given: Any, targets: Any) -> bool:
    """Whether a list of arrays is a model's several inputs, and not a list of samples."""
    if not (
        isinstance(given, list | tuple) and given[1:] and all(getattr(one, "shape", ()) for one in given)
    ):
        return False
    rows = getattr(
        next(iter(targets.values()), None) if isinstance(targets, Mapping) else targets, "shape", None
    )
    if isinstance(given, tuple):
        return not isinstance(targets, tuple)
    return bool(rows) and rows[0] != len(given) and all(one.shape[0] == rows[0] for one in given)  # type: ignore[index]


def _inputs_and_targets(given: tuple[Any, ...]) -> tuple[Any, Any]:
    """As Keras's fit takes them."""
    inputs, targets, weights = given[0], given[1], given[2] if given[2:] else None
    if _are_inputs(inputs, targets):
        inputs = Positional({str(at): np.asarray(one) for at, one in enumerate(inputs)})
    return inputs, targets if weights is None else Weighted()


def _is_image(piece: Any) -> bool:
    return isinstance(piece, os.PathLike) or images.is_picture(piece)


def _is_pair(piece: Any) -> bool:
    return isinstance(piece, tuple) and len(piece) == 2 and all(isinstance(one, str) for one in piece)


def _items_in(given: Any, targets: Any) -> Iterator[Item]:
    """Those in one element of the user's iterable."""
    if isinstance(given, tuple) and given and not _is_pair(given):
        return _items_in(*_inputs_and_targets(given)) if given[1:] else _items_in(given[0], targets)
    pieces = _pieces_in(given)
    return map(Item, pieces, by_piece(targets, len(pieces)) if pieces[1:] else [targets], strict=True)


def _pieces_in(piece: Any) -> Sequence[Any]:
    if _is_pair(piece) or _is_image(piece) or isinstance(piece, Positional):
        return [piece]
    found = texts.records_in(piece) if isinstance(piece, Mapping) else texts.strings_in(piece)
    if found:
        return found
    try:
        if isinstance(piece, Mapping):
            return [{name: np.asarray(value) for name, value in piece.items()}]
        return [np.asarray(piece)]
    except ValueError:
        raise AttnError("a piece of the data is ragged; expected an array or a dict of arrays.") from None


def _from_path(path: Path, asked: Sequence[str], notes: list[str]) -> Iterator[Item]:
    if not path.exists():
        raise AttnError(
            f"{path} does not exist. "
            "Expected .npy, .npz, a text file, or a folder of arrays, images or recordings."
        )
    if path.is_dir():
        files = _files_of_one_kind(path, notes)
        folders_of = [next(iter(file.relative_to(path).parts[:-1]), None) for file in files]
        names = tuple(sorted({name for name in folders_of if name}))
        for file, name in zip(files, folders_of, strict=True):
            folder = ClassFolder(name, names) if names else None
            yield from (Item(piece, folder) for piece in (_from_numpy(file) if _is_numpy(file) else [file]))
    elif _is_numpy(path):
        yield from map(Item, _from_numpy(path))
    elif path.suffix.lower() in (*images.SUFFIXES, *audio.SUFFIXES):
        yield Item(path)
    else:
        yield from map(Item, texts.of_file(path, asked))


def _is_numpy(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def _files_of_one_kind(folder: Path, notes: list[str]) -> list[Path]:
    """Arrays, recordings or images, whichever the folder has most of. Recordings may have a cover image."""
    files = list(folders.files_under(folder))
    kinds: dict[str, list[Path]] = {"arrays": [], "recordings": [], "images that Pillow reads": []}
    arrays, recordings, pictures = kinds.values()
    for file in files:
        if _is_numpy(file):
            arrays.append(file)
        elif file.suffix.lower() in audio.SUFFIXES:
            recordings.append(file)
        elif images.is_image(file):
            pictures.append(file)
    kind = max(kinds, key=lambda name: len(kinds[name]))
    if others := sorted(set(files) - set(kinds[kind])):
        if not kinds[kind]:
            raise AttnError(
                f"{folder} holds no arrays, images or recordings that can be read, only such as {others[0]}."
            )
        notes.append(folders.left_out(others, kind))
    return kinds[kind]


class _NpyReader:
    """A .npy stream, read some rows at a time."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        self.shape, self.fortran, self.dtype = read_header(file)
        self.file = file
        if self.dtype.hasobject:
            raise ValueError("pickled")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not self.shape or not self.row_bytes * self.shape[0]:
            raise ValueError(f"it has shape {list(self.shape)}, which holds no samples")
        if self.row_bytes > MAX_SAMPLE_BYTES:
            raise ValueError(f"one sample takes {self.row_bytes} bytes and the limit is {MAX_SAMPLE_BYTES}")
        if self.row_bytes * self.shape[0] > size:
            raise ValueError(f"it is cut short: shape {list(self.shape)} does not fit in {size} bytes")

    def take(self, rows: int) -> Array:
        flat = np.frombuffer(self.file.read(rows * self.row_bytes), self.dtype)
        return flat.reshape((rows, *self.shape[1:]), order="F" if self.fortran else "C")


def _from_numpy(path: Path) -> Iterator[Any]:
    with reading(path), ExitStack() as stack:
        if path.suffix.lower() == ".npy":
            streams = {"arr_0": _NpyReader(stack.enter_context(path.open("rb")), path.stat().st_size)}
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            streams = {
                entry.filename.removesuffix(".npy"): _NpyReader(
                    stack.enter_context(archive.open(entry)), entry.file_size
                )
                for entry in archive.infolist()
            }
        for piece in _chunks(streams):
            yield piece["arr_0"] if list(piece) == ["arr_0"] else piece  # NumPy's name for an unnamed array


def _chunks(streams: dict[str, _NpyReader]) -> Iterator[dict[str, Array]]:
    counts = {stream.shape[0] for stream in streams.values()}
    # Split along the first axis only if it is surely the batch. In 1 or 2 axes it may be one sample's tokens.
    if len(counts) == 1 and (max(counts) > MAX_LENGTH or any(len(one.shape) > 2 for one in streams.values())):
        (count,) = counts
        step = max(PIECE_BYTES // sum(stream.row_bytes for stream in streams.values()), 1)
        if count > max(step, 4) and not any(stream.fortran for stream in streams.values()):
            for start in range(0, count, step):
                yield {name: stream.take(min(step, count - start)) for name, stream in streams.items()}
            return
    if streams:
        yield {name: stream.take(stream.shape[0]) for name, stream in streams.items()}
