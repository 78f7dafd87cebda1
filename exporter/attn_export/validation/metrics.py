"""How an output is held against labels. The model allows some metrics, and the labels choose among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from attn_export.model.original import Original
from attn_export.sources.metadata import is_regression, is_trained_to_classify, scoring_of
from attn_export.validation.examples import LabelError
from attn_export.validation.score import ABSOLUTE_ERROR, ACCURACY
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Role, TensorSpec
from attn_runtime.bundle.task import Classification

NOT_SCORED = np.nan  # the truth at a position without a label


@dataclass(frozen=True)
class Metric:
    name: str
    truth: Callable[[Array, tuple[int, ...]], Array]  # (a label, the output's shape) -> the right answers
    answers: Callable[[Array], Array]  # of one sample's output
    is_by_class: bool = True  # else each value is a yes or a no for a class of its own


def _shaped(label: Array, shape: tuple[int, ...], expected: str) -> Array:
    if [size for size in label.shape if size != 1] != [size for size in shape if size != 1]:
        raise LabelError(f"a label has shape {list(label.shape)}; expected {expected}.")
    return label.reshape(shape)


def _class_numbers(label: Array, shape: tuple[int, ...]) -> Array:
    truth = _shaped(
        label, shape[:-1], f"classes as {list(shape[:-1]) or 'one number'}, or the output's {list(shape)}"
    )
    is_skipped = (truth < 0) & (truth.size > 1)  # as -100 marks a token to leave out
    wrong = truth[~is_skipped & ((truth != np.rint(truth)) | (truth < 0) | (truth >= shape[-1]))]
    if wrong.size:
        raise LabelError(
            f"a label is {wrong[0]:g}; expected a class from 0 to {shape[-1] - 1}. If yours are numbered in "
            "another way, list their numbers with --labels."
        )
    return np.where(is_skipped, NOT_SCORED, truth)


def _values(label: Array, shape: tuple[int, ...]) -> Array:
    return _shaped(label, shape, f"the output's {list(shape)}")


def _one_hot(is_soft: bool, label: Array, shape: tuple[int, ...]) -> Array:
    rows = _values(label, shape)
    is_skipped = ~rows.any(-1) & (rows.ndim > 1)  # padding
    real = rows[~is_skipped]
    if (
        (real < 0).any()
        or not np.allclose(real.sum(-1), 1, atol=1e-2)
        or not (is_soft or (real.max(-1) == 1).all())
    ):
        raise LabelError("a label has a value for each class, and is not one-hot. Give the class's number.")
    return np.where(is_skipped, NOT_SCORED, rows.argmax(-1))


def _flags(markers: Sequence[int], label: Array, shape: tuple[int, ...]) -> Array:
    truth = _values(label, shape)
    is_skipped = np.isin(truth, markers) & (truth.size > 1)
    if (wrong := truth[(truth != 0) & (truth != 1) & ~is_skipped]).size:
        raise LabelError(f"a label is {wrong[0]:g}; expected 0 or 1.")
    return np.where(is_skipped, NOT_SCORED, truth)


def _shares(label: Array, shape: tuple[int, ...]) -> Array:
    truth = _values(label, shape)
    if (wrong := truth[(truth < 0) | (truth > 1)]).size:
        raise LabelError(f"a label is {wrong[0]:g}, and the output lies from 0 to 1. Expected 0 or 1.")
    return truth


def _whole_numbers(label: Array, shape: tuple[int, ...]) -> Array:
    truth = _values(label, shape)
    if (wrong := truth[truth != np.rint(truth)]).size:
        raise LabelError(f"a label is {wrong[0]:g}; expected a whole number, as the output is.")
    return truth


def metrics_for(original: Original, spec: TensorSpec) -> Sequence[Metric]:
    """The first that every label fits is the one."""
    if spec.role is Role.RANKING:
        return [Metric(ACCURACY, lambda label, shape: _whole_numbers(label, shape[:-1]), lambda y: y[..., 0])]
    if np.dtype(spec.dtype).kind != "f":
        return [Metric(ACCURACY, _whole_numbers, np.asarray)]
    task, is_single = original.task, not spec.shape[1:] or spec.shape[-1] == 1
    is_known = isinstance(task, Classification) and task.output == spec.name
    scoring = task.scoring if is_known and isinstance(task, Classification) else scoring_of(original, spec)
    error = Metric(ABSOLUTE_ERROR, _values, np.asarray)
    if scoring is None or (is_known and is_regression(original, spec)):
        return [error]
    argmax: Callable[[Array], Any] = partial(np.argmax, axis=-1)
    classifies = (is_known and len(task.labels) > 1) or is_trained_to_classify(original, spec)
    is_exclusive = spec.role is Role.PROBABILITIES or (classifies and scoring == "softmax")
    by_class = [
        Metric(ACCURACY, _class_numbers, argmax),
        Metric(ACCURACY, partial(_one_hot, is_exclusive), argmax),
    ]
    if is_exclusive and not is_single:
        return by_class
    boundary = 0.5 if scoring == "none" else 0
    markers = (-100, -1) if classifies or scoring == "none" else (-100,)  # a regression's target may be -1
    flags = Metric(ACCURACY, partial(_flags, markers), lambda y: y > boundary, is_by_class=is_single)
    rest = [flags, Metric(ABSOLUTE_ERROR, _shares, np.asarray) if scoring == "none" else error]
    if classifies and scoring != "none":  # an error in logits would mean nothing
        rest = [flags]
    return rest if is_single else [*by_class, *rest]
