"""Follow values through a traced graph."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording

Bounds = tuple[float, float]

SHAPES = {"Rank", "Shape", "Size", "OnesLike", "ZerosLike"}  # these read no values
_BOUNDS: dict[str, Bounds] = {
    **dict.fromkeys(("Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("Abs", "Exp", "Relu", "Softplus", "Sqrt", "Square"), (0, math.inf)),
    "Relu6": (0, 6),
    "Tanh": (-1, 1),
}
_KEEP_BOUNDS = {
    *("AvgPool", "Max", "MaxPool", "Mean", "Min", "GatherV2", "Slice", "StridedSlice", "Unpack"),
    *("Cast", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient", "Transpose"),
}
_BINARY = {
    "AddV2": np.add,
    "BiasAdd": np.add,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Sub": np.subtract,
}
_DEPTH = 32  # operations to look back; a head has far fewer after its last product


def computed_from(
    recording: Recording, tensors: Iterable[Tensor], passes: Callable[[Any], bool] = lambda operation: True
) -> set[Any]:
    """The operations that make these tensors, and those that their values reach through any that pass."""
    found = {tensor.op for tensor in tensors}
    for operation in recording.owners:
        if (
            operation.type not in SHAPES
            and any(x.op in found for x in operation.inputs)
            and passes(operation)
        ):
            found.add(operation)
    return found


def bounds(tensor: Tensor) -> Bounds:
    """The least and the most that a tensor can hold, whatever the inputs."""

    @cache
    def of(operation: Any, depth: int) -> Bounds:
        kind = operation.type
        if kind in _BOUNDS:
            return _BOUNDS[kind]
        if kind == "Const" and (value := np.asarray(tf.get_static_value(operation.outputs[0]))).size:
            return float(value.min()), float(value.max())
        ends = (of(x.op, depth + 1) for x in operation.inputs if depth < _DEPTH and x.dtype.is_floating)
        if kind in _KEEP_BOUNDS:
            return next(ends, (-math.inf, math.inf))
        values: Any = np.nan
        if kind in ("ConcatV2", "Pack"):
            values = list(ends)
        elif kind in _BINARY and len(pair := list(ends)) == 2 and (kind != "RealDiv" or pair[1][0] > 0):
            with np.errstate(invalid="ignore"):
                values = _BINARY[kind].outer(*pair)
        if not np.size(values) or np.isnan(values).any():
            return -math.inf, math.inf
        return float(np.min(values)), float(np.max(values))

    return of(tensor.op, 0)
