"""The validation data of an export. It is read once, before the slow work, and scores any number of files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from attn_export.data.dataset import Data
from attn_export.data.samples import groups_of
from attn_export.data.split import digest_of
from attn_export.data.targets import LABELS
from attn_export.model.original import Original
from attn_export.progress import Progress
from attn_export.validation.examples import LabelError, examples_of
from attn_export.validation.score import Score
from attn_export.validation.scorer import Labelled, Scorer
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.bundle.task import Images
from attn_runtime.errors import AttnError
from attn_runtime.model import Model
from attn_runtime.tasks import images


@contextmanager
def blaming(data: Data) -> Iterator[None]:
    try:
        yield
    except LabelError as error:
        raise LabelError(f"{data.label} cannot score the model: {error}") from None


def _outputs(model: Model, name: str, arrays: Arrays) -> list[Array | None]:
    """By sample. An integer-only file refuses those outside its range."""
    count = inputs.row_count(arrays)
    try:
        return list(model.run(arrays)[name])
    except AttnError:
        if not (model.variant.quantization or model.variant.levels):
            raise
    if count == 1:
        return [None]
    return [_outputs(model, name, inputs.take_rows(arrays, [row]))[0] for row in range(count)]


def _require_labels_among(piece: Any, signature: Signature) -> None:
    """An array too many is most likely the labels, under another name."""
    if type(piece) is not dict or len(piece) <= len(signature.inputs):
        return
    if {LABELS, *(spec.name for spec in signature.outputs)}.isdisjoint(piece):
        raise LabelError(
            f"it has the arrays {list(piece)!r:.200}; expected the labels as `{LABELS}`. Rename them."
        )


class Validation:
    """Its samples wait in a file without a name, with the original's answers. Photographs are read again."""

    def __init__(
        self, file: IO[bytes], original: Original, data: Data, column: str | None, progress: Progress
    ) -> None:
        self._file, self._original, self._data, self._progress = file, original, data, progress
        self._batches = self._count = 0
        self._digests = bytearray()
        notes: list[str] = []
        examples = iter(progress.over(examples_of(data, original, notes), "Scoring the original"))
        with blaming(data):
            _require_labels_among(data.first, original.signature)
            if (first := next(examples, None)) is None:
                raise LabelError("the model can take none of its samples.")
            self._scorer = Scorer(original, first, column, notes)
            for group in groups_of(chain([first], examples), original):
                arrays = inputs.concatenate(list(group))
                self._write(self._scorer.labelled(group, arrays, original.expected(arrays)))
                self._digests += b"".join(map(digest_of, group))
        self._notes = [f"In the validation data: {note[0].lower()}{note[1:]}" for note in notes]

    def notes_beside(self, calibration: frozenset[bytes]) -> list[str]:
        """`calibration` has the digests of that data's samples."""
        size = len(self._digests) // self._count
        digests = (bytes(self._digests[at : at + size]) for at in range(0, len(self._digests), size))
        shared = sum(digest in calibration for digest in digests)
        note = f"{shared:,} validation sample(s) are calibration data too, so the score may flatter."
        return [*self._notes, note] if shared else self._notes

    def _write(self, batch: Labelled) -> None:
        self._file.write(json.dumps([batch.numbers, batch.files]).encode() + b"\n")
        arrays = () if all(batch.files) else batch.inputs.values()
        for array in (batch.expected, batch.real, *batch.labels, *arrays):
            np.save(self._file, array, allow_pickle=False)
        self._batches, self._count = self._batches + 1, self._count + len(batch.numbers)

    def _read(self) -> Labelled:
        numbers, files = json.loads(self._file.readline())
        expected, real, *labels = (np.load(self._file) for _ in range(len(numbers) + 2))
        specs, settings = self._original.signature.inputs, self._original.task.preprocessor
        if all(files):
            assert isinstance(settings, Images)
            pictures = [images.prepare(settings, specs[0], Path(file), file) for file in files]
            return Labelled({specs[0].name: np.concatenate(pictures)}, expected, real, labels, numbers, files)
        return Labelled(
            {spec.name: np.load(self._file) for spec in specs}, expected, real, labels, numbers, files
        )

    def score(self, model: Model) -> Score:
        self._file.seek(0)
        self._scorer.restart()
        for _ in self._progress.over(range(self._batches), f"Scoring the file on {self._count:,} samples"):
            batch = self._read()
            self._scorer.add(batch, _outputs(model, self._scorer.spec.name, batch.inputs))
        with blaming(self._data):
            return self._scorer.score()
