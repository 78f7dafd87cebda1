"""Preprocess the arrays that `run` is given: scale raw pixels, and mark the two texts of a pair."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Signature, TensorSpec
from attn_runtime.bundle.task import Images, Preprocessor, Text
from attn_runtime.errors import AttnError
from attn_runtime.tasks import images
from attn_runtime.tasks.tokenizer import SEGMENTS


def preprocess(signature: Signature, settings: Preprocessor, given: Any) -> Any:
    """`given`, with or without a batch axis. Whatever is malformed is left for `validate` to explain."""
    is_image = isinstance(settings, Images) and bool(settings.low)
    lacks_segments = isinstance(settings, Text) and settings.separator is not None
    named = given if isinstance(given, Mapping) else {signature.inputs[0].name: given}
    spec = signature.inputs[0]
    if spec.name not in named or not (is_image or (lacks_segments and SEGMENTS not in named)):
        return given
    try:
        array = np.asarray(named[spec.name])
    except ValueError:
        return given
    if array.dtype.kind not in "fiu" or not array.size or len(spec.shape) - array.ndim not in (0, 1):
        return given
    if isinstance(settings, Images):
        return {**named, spec.name: _pixels(settings, spec, array)}
    assert isinstance(settings, Text)
    return {**named, SEGMENTS: _segments(array == settings.separator)}


def _segments(is_separator: Array) -> Array:
    """1 from after the first separator up to the last."""
    if (most := is_separator.sum(-1).max()) > 2:
        raise AttnError(
            f"a row of the ids has {most} separator tokens, so its second text has no clear start. "
            f"Pass {SEGMENTS!r} too."
        )
    before = np.cumsum(is_separator, -1) - is_separator
    return ((before > 0) & (before < is_separator.sum(-1, keepdims=True))).astype(np.int32)


def _require_prepared(settings: Images, spec: TensorSpec, array: Array) -> None:
    """Floats are never scaled. Those that can only be raw pixels would give nonsense, so they are refused."""
    low, high = min(settings.low), max(settings.high)
    pictures = array.reshape(len(array) if array.ndim == len(spec.shape) else 1, -1)
    for picture in pictures[pictures.max(1) > high + (high - low)]:
        if picture.min() >= 0 and picture.max() <= 255:
            raise AttnError(
                f"input {spec.name!r} has floats from {picture.min():g} to {picture.max():g}; floats are "
                f"taken as prepared pixels, which run from {low:g} to {high:g}. Pass raw pixels as uint8."
            )


def _pixels(settings: Images, spec: TensorSpec, array: Array) -> Array:
    """The type alone says the scale: integers run from 0 to 255, and floats are prepared already."""
    if array.dtype.kind == "f":
        _require_prepared(settings, spec, array)
        return array
    if array.dtype != np.uint8 and not 0 <= array.min() <= array.max() <= 255:
        raise AttnError(
            f"input {spec.name!r} has integers from {array.min()} to {array.max()}; expected raw pixels "
            "from 0 to 255. Pass uint8, or prepared pixels as floats."
        )
    height, width, channels = images.size_of(settings, spec)
    if array.shape[-3:] == spec.shape[1:]:  # in the model's own layout, so resized and cropped already
        return images.scaled(settings, np.moveaxis(array, -3, -1) if settings.channels_first else array)
    if array.shape[-1] not in (1, 3, 4):
        raise AttnError(
            f"input {spec.name!r} holds raw pixels of shape {list(array.shape)}; expected "
            f"[batch, height, width, {channels}] or {spec.shape_text()}. Move the channels to the last axis."
        )
    if array.shape[-3:] == (height, width, channels) and settings.resize in ((), (height, width)):
        return images.scaled(settings, array)
    pictures = array.astype(np.uint8).reshape(-1, *array.shape[-3:])
    rows = np.concatenate([images.prepare(settings, spec, one, f"input {spec.name!r}") for one in pictures])
    return rows if array.ndim == 4 else rows[0]
