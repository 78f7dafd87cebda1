"""Score a model file beside its original, a batch of labelled samples at a time."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from attn_export.data.targets import Columns
from attn_export.model.keras_private import get_keras_mask
from attn_export.model.original import Original, Tensors
from attn_export.validation.examples import Example, LabelError, label_of, numbers_of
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
    real: Array  # False at its padding; it broadcasts to that output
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


def _mask_of(original: Original, output: str, inputs: Tensors) -> Tensors:
    mask = get_keras_mask(original.forward(inputs)[output])
    return {} if mask is None else {"mask": mask}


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
        self._may_be_masked = len(self.spec.shape) > 2 and not original.is_one_layer
        self.restart()

    def restart(self) -> None:
        self._tallies, self._refused = [Tally(metric, self._classes) for metric in self._metrics], 0

    def labelled(self, examples: Sequence[Example], inputs: Arrays, expected: Arrays) -> Labelled:
        """A metric that one of the labels does not fit is out from here on."""
        labels, output = [], expected[self.spec.name]
        for example in examples:
            try:
                label = label_of(example.targets, self._classes, self._column, self._notes)
                labels.append(self._by_name(label, output.shape[1:]))
                self._narrow(labels[-1], output.shape[1:])
            except LabelError as error:
                raise LabelError(f"at {example.path or f'sample {example.number}'}, {error}") from None
        if not np.isfinite(output).all():
            number = examples[int(np.isfinite(output).reshape(len(output), -1).all(1).argmin())].number
            raise LabelError(
                f"at sample {number}, the original gives NaN or infinity. Leave that sample out."
            )
        files = [str(one.path) if one.path else None for one in examples]
        return Labelled(
            inputs, output, self._real(inputs, output.shape), labels, [one.number for one in examples], files
        )

    def _by_name(self, label: Array, shape: tuple[int, ...]) -> Array:
        """Where the classes are called 1, 2 and 3, a label of 1 is the first."""
        names = numbers_of(self._classes)
        if (
            not names
            or names == list(range(len(names)))
            or (label.size == math.prod(shape) and shape[-1] > 1)
        ):
            return label
        matches = label[..., None] == names
        if (wrong := label[~matches.any(-1) & ((label >= 0) | (label.size == 1))]).size:
            raise LabelError(f"a label is {wrong[0]:g}; expected one of {', '.join(self._classes):.300}.")
        return np.where(matches.any(-1), matches.argmax(-1), label)

    def _real(self, inputs: Arrays, shape: tuple[int, ...]) -> Array:
        """Keras's `evaluate` leaves out the positions that the output's own mask hides."""
        original = self._original
        real = real_values(original.signature, self.spec, inputs, shape)
        if self._may_be_masked:
            mask = original.run(partial(_mask_of, original, self.spec.name), inputs).get("mask")
            self._may_be_masked = mask is not None and mask.shape == shape[: mask.ndim]
            if mask is not None and self._may_be_masked:
                real = real & mask.reshape(*mask.shape, *[1] * (len(shape) - mask.ndim))
        return real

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
        real = np.broadcast_to(batch.real, batch.expected.shape)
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
