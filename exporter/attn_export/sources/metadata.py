"""What a Keras model does not say about itself: the names of its classes, and how its images are scaled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from attn_export.model.dataflow import bounds
from attn_export.model.original import Original
from attn_export.model.tracing import record
from attn_runtime.bundle.signature import Role, TensorSpec
from attn_runtime.bundle.task import Classification, Images, Preprocessor
from attn_runtime.errors import AttnError

MIN_SIDE = 8
ROUNDING = 1e-6  # an average's weights, as float32 holds them, may add up to this much over 1
_BINARY_LOSSES = {"bce", "binarycrossentropy", "binaryfocalcrossentropy"}
_REGRESSION_LOSSES = {
    *("huber", "logcosh", "mae", "mape", "mse", "msle", "poisson"),
    *("meanabsoluteerror", "meanabsolutepercentageerror", "meansquarederror", "meansquaredlogarithmicerror"),
}
_SIGMOID = "The output is read as logits, so `classify` gives its sigmoid. `run` gives the output itself."
_KEEPS_THE_SCALE = ("InputLayer", "Resizing", "CenterCrop", "Cropping2D", "ZeroPadding2D", "Dropout")


def with_labels(original: Original, labels: Sequence[str]) -> Original:
    task = original.task
    outputs = [one for one in original.signature.outputs if task.output in (None, one.name)]
    widths = (len(labels), 1) if len(labels) == 2 else (len(labels),)  # one score may decide between two
    fitting = [one for one in outputs if one.dtype == "float32" and one.shape[1:] and one.shape[-1] in widths]
    if len(fitting) != 1 or task.kind not in ("features", "classification") or original.is_one_layer:
        found = ", ".join(f"{one.name} {one.shape_text()}" for one in outputs)
        raise AttnError(
            f"--labels has {len(labels)} names, and the model gives {found}; expected a classifier with one "
            "such output. Give a name for each score, in order."
        )
    (output,) = fitting
    scoring = task.scoring if isinstance(task, Classification) else scoring_of(original, output)
    is_number = scoring is None or (scoring == "none" and len(task.labels) == 1)
    if is_number and output.shape[-1] == 1 and labels[1:]:
        raise AttnError(
            f"--labels has two names, and output {output.name!r} is a regression's one number: neither a "
            "logit nor a probability. Give one name, or end the model in a sigmoid."
        )
    classification = Classification(output.name, tuple(labels), task.preprocessor, scoring or "none")
    return replace(original, task=classification)


def as_classifier(original: Original) -> Original:
    """A text model that gives one row of scores has the labels "0", "1" and so on."""
    output, *others = original.signature.outputs
    width = output.shape[-1]
    if others or len(output.shape) != 2 or output.dtype != "float32" or not isinstance(width, int):
        return original
    scoring = scoring_of(original, output)
    labels = range(max(width, 2) if scoring else width)  # one score decides between two
    task = Classification(output.name, tuple(map(str, labels)), scoring=scoring or "none")
    notes = (_SIGMOID,) if scoring == "sigmoid" else ()
    return replace(original, task=task, notes=(*original.notes, *notes))


def _bounds(original: Original, output: TensorSpec) -> tuple[float, float]:
    return bounds(record(original.root, original.forward, original.signature).outputs[output.name])


def _are_shares(low: float, high: float) -> bool:
    return low >= -ROUNDING and high <= 1 + ROUNDING


def scoring_of(original: Original, output: TensorSpec) -> str | None:
    """From what the operations let the output hold, and then from the loss. None for a regression."""
    low, high = _bounds(original, output)
    if _are_shares(low, high):
        return "none"
    loss = _loss_name(original, output)
    if loss in _REGRESSION_LOSSES or (output.shape[-1] == 1 and low >= 0):
        return None
    return "sigmoid" if output.shape[-1] == 1 or loss in _BINARY_LOSSES else "softmax"


def is_regression(original: Original, output: TensorSpec) -> bool:
    """Whether a classification task's output is plain numbers, which it says by scoring them as they are."""
    task = original.task
    is_unscored = isinstance(task, Classification) and task.scoring == "none"
    return is_unscored and output.role is Role.VALUES and not _are_shares(*_bounds(original, output))


def is_trained_to_classify(original: Original, output: TensorSpec) -> bool:
    return any(kind in _loss_name(original, output) for kind in ("crossentropy", "bce", "hinge"))


def _loss_name(original: Original, output: TensorSpec) -> str:
    """Keras's name for an output's loss: a string, a function, an object, or a file's record of those."""
    loss, names = getattr(original.root, "loss", None), [spec.name for spec in original.signature.outputs]
    if isinstance(loss, Mapping) and "class_name" not in loss:
        loss = loss.get(output.name)
    elif isinstance(loss, list | tuple) and len(loss) == len(names):
        loss = loss[names.index(output.name)]
    if isinstance(loss, dict):
        loss = loss.get("config") if loss.get("class_name") == "function" else loss.get("class_name")
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower().replace("_", "")


def with_images(original: Original, pixel_range: Sequence[float] | None) -> Original:
    """A model whose one input is plainly an image takes photographs, stretched as Keras's loaders do."""
    spec, *others = original.signature.inputs
    sizes = [size for size in spec.shape[1:] if isinstance(size, int)]
    first = len(sizes) == 3 and sizes[-1] not in (1, 3)
    *sides, channels = [*sizes[1:], sizes[0]] if first else sizes or [0]
    is_image = len(spec.shape) == 4 and len(sides) == 2 and min(sides) >= MIN_SIDE and channels in (1, 3)
    if others or not is_image or type(original.task.preprocessor) is not Preprocessor:
        if pixel_range:
            raise AttnError(
                f"--pixel-range is for a Keras model with one input of [batch, height, width, 1 or 3]; this "
                f"source takes {', '.join(one.shape_text() for one in original.signature.inputs)}"
                f"{', prepared as it says itself' if is_image else ''}. Leave the flag out."
            )
        return original
    if pixel_range is None and (spec.dtype == "uint8" or _rescales(original.root)):
        pixel_range = (0, 255)
    if pixel_range and spec.dtype != "float32" and tuple(pixel_range) != (0, 255):
        raise AttnError(f"--pixel-range is {list(pixel_range)}, but the input is {spec.dtype}. Give 0,255.")
    low, high = ((float(end),) * channels for end in pixel_range) if pixel_range else ((), ())
    stated = {"input": f"pixels from {low[0]:g} to {high[0]:g}"} if low else {}
    images = Images(stated, low, high, tuple(sides), channels_first=first)
    return replace(original, task=replace(original.task, preprocessor=images))


def _steps(model: Any) -> Iterator[Any]:
    operations = model.layers if isinstance(model, keras.Sequential) else getattr(model, "operations", ())
    if not getattr(model, "inputs", None) and not isinstance(model, keras.Sequential):
        yield model  # a layer, or a subclassed model, whose order of steps only its code knows
        return
    for operation in operations:
        yield from _steps(operation) if isinstance(operation, keras.Model) else [operation]


def _rescales(model: Any) -> bool:
    """Whether the model starts by bringing 0 to 255 down to a range of 1 or 2."""
    for step in _steps(model):
        if isinstance(step, keras.layers.Rescaling):
            return bool(np.all(np.abs(np.asarray(step.scale) * 255 - 1.5) < 0.55))
        name = type(step).__name__
        if not (
            type(step).__module__.startswith("keras.")
            and (name in _KEEPS_THE_SCALE or name.startswith("Random"))
        ):
            return False
    return False
