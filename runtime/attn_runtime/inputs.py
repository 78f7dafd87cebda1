"""Check what a caller passed against a signature, and fit it to a static graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import BATCH, Lengths, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError


def by_name(signature: Signature, given: Any) -> dict[str, Any]:
    """Name a bare array after the model's first input, and refuse names that the model lacks."""
    named = dict(given) if isinstance(given, Mapping) else {signature.inputs[0].name: given}
    expected = [spec.name for spec in signature.inputs]
    optional = [spec.name for spec in signature.inputs if spec.default is not None]
    if {*named, *optional} != set(expected):
        raise AttnError(f"got inputs {list(named)}; the model takes {expected}. Pass each under its name.")
    return named


def with_batch_axis(signature: Signature, given: Any) -> tuple[Arrays, bool]:
    """Named arrays with a batch axis, and whether it had to be added."""
    named = by_name(signature, given)
    single = all(
        named[spec.name].ndim == len(spec.shape) - 1 for spec in signature.inputs if spec.name in named
    )
    return (take_rows(named, None) if single else named), single


def validate(signature: Signature, given: Any) -> tuple[Arrays, int, Lengths]:
    """Clean, batched inputs with their number of rows and their lengths. Defaults fill those left out."""
    named = by_name(signature, given)
    sizes: dict[Any, int] = {}
    arrays = {}
    for spec in signature.inputs:
        if spec.name in named:
            arrays[spec.name] = array = _clean(spec, named[spec.name])
            fits = array.ndim == len(spec.shape) and all(
                size == (sizes.setdefault(expected, size) if isinstance(expected, str) else expected)
                for size, expected in zip(array.shape, spec.shape)
            )
            if not fits:
                raise AttnError(
                    f"input {spec.name!r} has shape {list(array.shape)}; expected {spec.shape_text()}, "
                    "with equal sizes wherever the names are equal. Reshape it."
                )
    rows, lengths = sizes[BATCH], tuple(sizes.get(axis.name, 1) for axis in signature.axes)
    for spec in signature.inputs:
        if spec.name not in arrays:
            arrays[spec.name] = np.full(signature.shape(spec, rows, lengths), spec.default, spec.dtype)
    return arrays, rows, lengths


def _clean(spec: TensorSpec, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise AttnError(f"input {spec.name!r} is ragged; expected an array {spec.shape_text()}.") from None
    if array.dtype.kind not in "fiub" or array.size == 0:
        found = f"has type {array.dtype}" if array.size else "is empty"
        raise AttnError(f"input {spec.name!r} {found}; expected {spec.dtype} {spec.shape_text()}.")
    # Interpreters misread other byte orders and strides, so everything becomes native and contiguous.
    if array.dtype == spec.dtype:
        clean = np.ascontiguousarray(array)
    else:
        with np.errstate(all="ignore"):
            clean = np.ascontiguousarray(array, spec.dtype)
        if clean.dtype.kind != "f" and not np.array_equal(clean, array):
            raise AttnError(
                f"input {spec.name!r} has values that {spec.dtype} cannot hold. Pass {spec.dtype}."
            )
    require_sound(spec, clean)
    return clean


def layout_of(named: Mapping[Any, Any]) -> tuple[Any, ...] | None:
    """All about plain arrays but their values; None for anything else."""
    layout = []
    for name, array in named.items():
        if type(array) is not np.ndarray or not array.flags.c_contiguous:
            return None
        layout.append((name, array.shape, array.dtype))
    return tuple(layout)


def require_sound(spec: TensorSpec, clean: Array) -> None:
    # int8 kernels turn NaN into plausible numbers. One dot product finds NaN, infinity and overflow.
    if clean.dtype.kind == "f" and not math.isfinite(np.vdot(clean, clean)):
        raise AttnError(
            f"input {spec.name!r} holds NaN, infinity or values too large to square in float32; "
            "expected finite numbers. Clean the data first."
        )
    if spec.limit is not None and not _is_within(clean, spec.limit):
        raise AttnError(
            f"input {spec.name!r} has values from {clean.min():g} to {clean.max():g}; "
            f"expected 0 to {spec.limit - 1}. Check how it was encoded."
        )
    if spec.least and not real_positions(clean).all():
        raise AttnError(
            f"input {spec.name!r} has padding (0), where the original's results depend on later positions. "
            "A stream needs none: leave those positions out."
        )


def real_positions(array: Array) -> Array:
    """[1, seq, ...] -> [seq]: those that are not all zeros."""
    return np.asarray(array.reshape(array.shape[1], -1).any(1))


def _is_within(array: Array, limit: int) -> bool:
    if array.dtype == np.int32:  # read as unsigned, a negative number is too large as well
        return bool(np.maximum.reduce(array.view(np.uint32), None) < limit)
    return bool(0 <= array.min() <= array.max() < limit)


def by_channel(array: Array) -> Array:
    """[rows, ..., channels] -> [tokens, channels]"""
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)


def without_padding(signature: Signature, arrays: Arrays) -> Arrays:
    """With zeros in the float inputs wherever the signature's mask has them."""
    cleared = dict(arrays)
    for spec in signature.inputs if signature.mask else ():
        if (
            spec.dtype == "float32"
            and spec.role is Role.VALUES
            and spec.shape[1:2] == (signature.axes[0].name,)
        ):
            array = arrays[spec.name]
            cleared[spec.name] = np.where(
                np.expand_dims(arrays[signature.mask or ""], tuple(range(2, array.ndim))) != 0, array, 0
            )
    return cleared


def pad(signature: Signature, inputs: Arrays, lengths: Lengths, specs: tuple[TensorSpec, ...] = ()) -> Arrays:
    """Append zeros along every length axis of the inputs that are given, or of other `specs`."""
    sizes, padded = signature.sizes(lengths), {}
    for spec in specs or signature.inputs:
        if spec.name in inputs:
            array = inputs[spec.name]
            shape = [sizes.get(name, size) for name, size in zip(spec.shape, array.shape)]
            padded[spec.name] = np.zeros(shape, array.dtype)
            padded[spec.name][tuple(map(slice, array.shape))] = array
    return padded


def trim(signature: Signature, specs: tuple[TensorSpec, ...], arrays: Arrays, lengths: Lengths) -> Arrays:
    """Cut every length axis of the signature's inputs or outputs."""
    sizes = signature.sizes(lengths)
    return {
        spec.name: arrays[spec.name][tuple(slice(sizes.get(one)) for one in spec.shape)] for spec in specs
    }


def concatenate(parts: list[Arrays], axis: int = 0) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}


def take_rows(arrays: Arrays, rows: Any) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))
