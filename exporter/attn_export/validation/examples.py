"""Samples with their labels, from whichever place the data has those."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attn_export.data.dataset import Data
from attn_export.data.samples import numbered_samples, text_item
from attn_export.data.targets import LABELS, ClassFolder, Columns, Miscount, Weighted, by_piece
from attn_export.model.original import Original
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.task import Task, Text
from attn_runtime.errors import AttnError

_USUAL_COLUMNS = ("label", "labels", LABELS)
_TRUTHS = {
    spell(word): value
    for value, word in enumerate(("false", "true"))
    for spell in (str, str.title, str.upper)
}


class LabelError(AttnError):
    """The labels are missing, or do not fit the model."""


class Example(dict[str, Array]):
    """A sample's inputs."""

    def __init__(self, sample: Arrays, number: int, path: Path | None, targets: Any) -> None:
        super().__init__(sample)
        self.number, self.path, self.targets = number, path, targets


def examples_of(data: Data, original: Original, notes: list[str]) -> Iterator[Example]:
    """Each sample comes from the piece that was read last, as no reader of labelled samples reads ahead."""
    rows: Iterator[Any] = iter(())
    extra = 0  # rows after the first, in the pieces so far
    for sample, row, count, beside in numbered_samples(data, original, notes):
        place, (piece, targets) = data.last
        if isinstance(piece, tuple) and targets is None and text_item(original.task, piece) != piece:
            targets = piece[1]
        if not row:
            targets = beside.get(LABELS, beside) if beside else targets
            rows = by_piece(targets, count) if count > 1 else iter([targets])
        extra += bool(row)
        path = Path(piece) if isinstance(piece, os.PathLike) and data.is_images else None
        example = Example(sample, place + extra, path, next(rows))
        if example.targets is not None and _lacks_its_pair(original.task, piece):
            example.targets = LabelError("the model takes pairs of texts, and a sample has one. Give both.")
        yield example


def _lacks_its_pair(task: Task, piece: Any) -> bool:
    takes_pairs = isinstance(task.preprocessor, Text) and task.preprocessor.pairs == "expected"
    item = text_item(task, piece)
    return takes_pairs and isinstance(item, str) and item.count("\t") != 1


def usual_columns(columns: Columns) -> list[str]:
    return [key for name in columns if (key := name.strip().lower()) in _USUAL_COLUMNS]


def _cell(columns: Columns, asked: str | None) -> Any:
    by_key = {name.strip().lower(): value for name, value in columns.items() if name.strip()}
    chosen = [asked.strip().lower()] if asked else usual_columns(columns)
    if len(chosen) != 1 or chosen[0] not in by_key:
        expected = f"expected {asked!r}" if asked else "name the one with the labels with --label-column"
        raise LabelError(f"beside its texts it has the columns {list(columns)!r:.200}; {expected}.")
    return by_key[chosen[0]]


def _has_names(classes: Sequence[str]) -> bool:
    return list(classes) != list(map(str, range(len(classes))))


def _folder_class(folder: ClassFolder, classes: Sequence[str], notes: list[str]) -> str:
    """A model without names has its classes in the order of the folders' names, as Keras's loader does."""
    names = folder.all_names
    if folder.name is None:
        raise LabelError("a file is in no class's folder. Put each into a folder named after its class.")
    if _has_names(classes) or (len(names) != len(classes) and set(names) <= set(classes)):
        return folder.name
    if len(names) != len(classes):
        raise LabelError(
            f"it has {len(names)} folders, and the model {len(classes)} classes. Name those with --labels."
        )
    if set(names) == set(classes) and list(names) != list(classes):
        raise LabelError(
            "its folders are numbers, which Keras sorts as text (0, 1, 10, 2). Say which order the model "
            "has with --labels."
        )
    note = f"The folders are taken as the classes in the order of their names: {', '.join(names):.200}."
    if _has_names(names) and note not in notes:
        notes.append(note)
    return str(names.index(folder.name))


def numbers_of(classes: Sequence[str]) -> list[float]:
    """The classes' names, if all of them are numbers."""
    try:
        return list(map(float, classes))
    except ValueError:
        return []


def _numbers(texts: Array, classes: Sequence[str]) -> Array:
    """Of the classes that these name. Any other text has to be a number."""
    named = {} if numbers_of(classes) else {name: index for index, name in enumerate(classes)}
    known = _TRUTHS | named
    words = [one.decode(errors="replace") if isinstance(one, bytes) else str(one) for one in texts.flat]
    values = []
    for word in map(str.strip, words):
        try:
            values.append(known[word] if word in known else float(word))
        except ValueError:
            if word and _has_names(classes):
                expected = f"expected one of {', '.join(classes):.300}, or its number"
            else:
                expected = "expected a number" + (
                    ", or name the model's classes with --labels" if word else ""
                )
            raise LabelError(f"a label is {word!r:.80}; {expected}.") from None
    return np.reshape(values, texts.shape)


def label_of(targets: Any, classes: Sequence[str], column: str | None, notes: list[str]) -> Array:
    """One sample's, as numbers."""
    if isinstance(targets, LabelError):
        raise targets
    if isinstance(targets, Miscount):
        raise LabelError(f"it has {targets.targets} labels for {targets.pieces} samples. Give one for each.")
    if isinstance(targets, Weighted):
        raise LabelError(
            "it has sample weights, which the score does not apply. Give only (inputs, targets)."
        )
    if isinstance(targets, Columns):
        targets = _cell(targets, column)
    elif column:
        raise LabelError("--label-column is for a table or for records of text, and it is neither.")
    elif isinstance(targets, ClassFolder):
        targets = _folder_class(targets, classes, notes)
    elif isinstance(targets, Mapping):
        return label_of(next(iter(targets.values())), classes, None, notes)
    if targets is None:
        raise LabelError(
            f"it has no labels. Give an .npz with an array `{LABELS}`, a table with a `label` column, "
            "a folder for each class or, in Python, (inputs, targets)."
        )
    try:
        label = np.asarray(targets)
    except ValueError:
        raise LabelError("a label is ragged; expected a number, a name or an array.") from None
    label = (label if label.dtype.kind in "biuf" else _numbers(label, classes)).astype(np.float64)
    if not np.isfinite(label).all():
        raise LabelError("a label is NaN or infinite. Leave such samples out.")
    return label
