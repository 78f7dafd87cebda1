"""Score a model file beside its original, a batch of labelled samples at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attn_export.data.targets import Columns
from attn_export.model.original import Original
from attn_export.validation.examples import Example, LabelError, label_of
from attn_export.validation.metrics import Metric, metrics_for
from attn_export.validation.score import Score
from attn_export.validation.tally import Tally
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role, TensorSpec
from attn_runtime.verify.measures import real_values

_SCORED_TASKS = ("features", "classification", "embedding")


class Labelled(NamedTuple):
    """A batch, with a row or an entry for each sample."""

    inputs: Arrays
    expected: Array  # the original's output
    labels: Sequence[Array]
    numbers: Sequence[int]
    files: Sequence[str | None]


def _scored_output(original: Original, example: Example) -> TensorSpec:
    task, targets = original.task, example.targets
    if task.kind not in _SCORED_TASKS or (original.is_one_layer and original.read_text):
        kind = "one layer of a model" if original.is_one_layer else f"a model for {task.kind}"
        raise LabelError(f"labels score a classifier or a regression, and this is {kind}.")
    specs = [spec for spec in original.signature.outputs if spec.role is not Role.ATTENTION]
    is_named = isinstance(targets, Mapping) and not isinstance(targets, Columns)
    names = list(targets) if is_named else [task.output] if task.output else [spec.name for spec in specs]
    if len(names) != 1 or all(spec.name != names[0] for spec in specs):
        raise LabelError(
            f"the model has the outputs {[spec.name for spec in specs]}; expected labels for one of them. "
            "Give them under its name, in the .npz or as (inputs, {name: labels}), or pick it with --labels."
        )
    return original.signature.output(names[0])


class Scorer:
    """`example` is the data's first."""

    def __init__(self, original: Original, example: Example, column: str | None, notes: list[str]) -> None:
        self._original, self._column, self._notes = original, column, notes
        self.spec = _scored_output(original, example)
        self._metrics: Sequence[Metric] = metrics_for(original, self.spec)
        width = self.spec.shape[-1] if self.spec.shape[1:] else 1
        numbered = map(str, range(max(width, 2) if isinstance(width, int) else 0))
        self._classes = original.task.labels if original.task.output == self.spec.name else ()
        self._classes = self._classes if self._classes[1:] else tuple(numbered)
        self.restart()

    def restart(self) -> None:
        self._tallies, self._refused = [Tally(metric, self._classes) for metric in self._metrics], 0

    def labelled(self, examples: Sequence[Example], inputs: Arrays, expected: Arrays) -> Labelled:
        """A metric that one of the labels does not fit is out from here on."""
        labels, output = [], expected[self.spec.name]
        for example in examples:
            try:
                labels.append(label_of(example.targets, self._classes, self._column, self._notes))
                self._narrow(labels[-1], output.shape[1:])
            except LabelError as error:
                raise LabelError(f"at {example.path or f'sample {example.number}'}, {error}") from None
        if not np.isfinite(output).all():
            number = examples[int(np.isfinite(output).reshape(len(output), -1).all(1).argmin())].number
            raise LabelError(
                f"at sample {number}, the original gives NaN or infinity. Leave that sample out."
            )
        files = [one.path and str(one.path) for one in examples]
        return Labelled(inputs, output, labels, [one.number for one in examples], files)  # type: ignore[arg-type]

    def _narrow(self, label: Array, shape: tuple[int, ...]) -> None:
        errors = {}
        for metric in self._metrics:
            try:
                metric.truth(label, shape)
            except LabelError as error:
                errors[metric] = error
        if len(errors) == len(self._metrics):  # the last metric is for labels of the output's own shape
            raise errors[self._metrics[-1 if label.size == math.prod(shape) else 0]]
        self._metrics = [metric for metric in self._metrics if metric not in errors]
        self._tallies = [tally for tally in self._tallies if tally.metric not in errors]

    def add(self, batch: Labelled, actual: Sequence[Array | None]) -> None:
        """`actual` has the file's output for each sample, or None where it refused that."""
        shape = batch.expected.shape
        real = np.broadcast_to(real_values(self._original.signature, self.spec, batch.inputs, shape), shape)
        rows = zip(batch.numbers, batch.files, batch.labels, real, batch.expected, actual, strict=True)
        for number, file, label, is_real, wanted, got in rows:
            self._refused += got is None
            for tally in self._tallies if got is not None else ():
                tally.add(number, file, label, is_real, (wanted, got))

    def score(self) -> Score:
        if not self._tallies[0].samples:
            cause = (
                "the file refuses every sample, as outside its range" if self._refused else "no label counts"
            )
            raise LabelError(f"{cause}. Give labelled data that is like the calibration data.")
        return self._tallies[0].score(self._refused)
