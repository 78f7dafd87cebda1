"""TensorFlow's operators as nodes. One that is missing here has no integer form."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from attn_export.integer import operations as ops
from attn_export.integer.graph import Node
from attn_export.quantize.plan import Window
from attn_runtime.arrays import Array

HIDING = -1e3  # a score that is lowered by more gets no weight
_HUGE, MAX_RUNS = 1e9, 64
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# (a, b, c): for u <= 0, each is within 0.002 of a * sigmoid(b * u + c).
_EXP, _LOG_1_PLUS_EXP = (55.598, 1.0101, -4.0), (2.446, 0.9885, -0.9299)


class Unsupported(Exception):
    """Its text, if it has any, says what the operator was used for."""


class Lookup(NamedTuple):
    """A function of an input of ids, such as the mask that marks those that are not 0."""

    ids: Node
    table: Array


def as_node(value: Any) -> Node:
    if isinstance(value, Lookup):
        levels = np.unique(value.table).astype(np.float64)
        if len(levels) != 2:
            return ops.gather(*value)
        return ops.affine(ops.gather(value.ids, value.table == levels[1]), levels[1] - levels[0], levels[0])
    return value if isinstance(value, Node) else ops.constant(value)


def _constant(value: Any) -> Array:
    if not isinstance(value, np.ndarray):
        raise Unsupported
    return value


def _arithmetic(kind: str, operation: Any, left: Any, right: Any) -> Node:
    sign = -1 if kind == "sub" else 1
    if isinstance(right, np.ndarray):
        return ops.affine(as_node(left), *((right, 0) if kind == "mul" else (1, sign * right.astype(float))))
    if isinstance(left, np.ndarray):
        return ops.affine(as_node(right), *((left, 0) if kind == "mul" else (sign, left)))
    return ops.binary(kind, as_node(left), as_node(right))


def _mul(operation: Any, left: Any, right: Any) -> Node:
    made = _arithmetic("mul", operation, left, right)
    if made.kind == "affine" and made.inputs[0].is_mask and not made.bias.any():
        mask = ops.constant(made.values)
        return ops.binary("masked", made.inputs[0], mask) if mask.is_mask else made
    return made


def _sqrt(operation: Any, x: Node) -> Node:
    return ops.binary("mul", x, ops.unary("rsqrt", x))


def _divide(operation: Any, left: Any, right: Any) -> Node:
    """By a tensor that is positive, which calibration checks."""
    if isinstance(right, np.ndarray):
        return ops.affine(as_node(left), 1 / right.astype(float))
    x = as_node(right)
    if x.kind == "mul" and x.inputs[1].kind == "rsqrt" and x.inputs[1].inputs[0] is x.inputs[0]:
        return _mul(operation, left, x.inputs[1])
    root = ops.unary("rsqrt", x)
    return _mul(operation, left, ops.binary("mul", root, root))


def _power(operation: Any, x: Node, exponent: Any) -> Node:
    powers = {2.0: ops.binary("mul", x, x), 0.5: _sqrt(operation, x), -0.5: ops.unary("rsqrt", x)}
    if _constant(exponent).size > 1 or exponent.item() not in powers:
        raise Unsupported
    return powers[exponent.item()]


def _extreme(sign: int, operation: Any, left: Any, right: Any) -> Node:
    """The larger of two, or with a `sign` of -1 the smaller."""
    left, right = (right, left) if isinstance(left, np.ndarray) else (left, right)
    if isinstance(right, np.ndarray) and (sign * right < -_HUGE).all():  # a guard against infinity
        return as_node(left)
    if sign < 0 and as_node(left).is_mask and as_node(right).is_mask:
        return ops.binary("masked", as_node(left), as_node(right))
    over = ops.relu(ops.affine(_arithmetic("sub", operation, left, right), sign))
    return _arithmetic("add", operation, ops.affine(over, sign), right)


def _abs(operation: Any, x: Node) -> Node:
    return ops.binary("sub", ops.affine(ops.relu(x), 2), x)


def _with_tail(x: Node, negative: Node, fit: tuple[float, float, float], height: float, at_0: float) -> Node:
    """relu(x) + height * (the fitted function of `negative`, less `at_0`)"""
    tail = ops.unary("sigmoid", ops.affine(negative, *fit[1:]))
    return ops.binary("add", ops.relu(x), ops.affine(tail, height * fit[0], -height * at_0))


def _elu(alpha: float, scale: float, operation: Any, x: Node) -> Node:
    return ops.affine(_with_tail(x, ops.affine(ops.relu(ops.affine(x, -1)), -1), _EXP, alpha, 1), scale)


def _softplus(operation: Any, x: Node) -> Node:
    return _with_tail(x, ops.affine(_abs(operation, x), -1), _LOG_1_PLUS_EXP, 1, 0)


def _not(operation: Any, x: Node) -> Node:
    return ops.affine(x, -1, 1)


def _select(operation: Any, condition: Any, chosen: Any, other: Any) -> Node:
    if isinstance(chosen, np.ndarray) and not isinstance(other, np.ndarray):
        condition = ~condition if isinstance(condition, np.ndarray) else _not(operation, as_node(condition))
        chosen, other = other, chosen
    if isinstance(other, np.ndarray) and (other < HIDING).all():
        hidden = _arithmetic("sub", operation, np.ones(()), as_node(condition))
        penalty = ops.affine(hidden, max(float(other.max()), -_HUGE))
        return _arithmetic(
            "add", operation, chosen, penalty.values if penalty.kind == "constant" else penalty
        )
    difference = _arithmetic("sub", operation, as_node(chosen), other)
    return _arithmetic("add", operation, _mul(operation, difference, condition), other)


def _cast(operation: Any, x: Node) -> Node:
    if (
        operation.get_attr("SrcT").is_floating
        and not operation.get_attr("DstT").is_floating
        and not x.is_mask
    ):
        raise Unsupported(f"a cast to {operation.get_attr('DstT').name}")
    return x


def _comparison(compare: Any, operation: Any, x: Node, other: Any) -> Node:
    """Only of a mask, which has two values."""
    if not x.is_mask:
        raise Unsupported
    off, on = (compare(level, _constant(other)).astype(float) for level in (0, 1))
    return ops.affine(x, on - off, off)


def _hiding(x: Node) -> tuple[Node, list[Node]]:
    """Scores without what was added to hide some of them, and masks of the others."""
    if x.kind == "affine" and (x.bias < HIDING).any():
        scores, masks = _hiding(ops.affine(x.inputs[0], x.values, np.where(x.bias < HIDING, 0, x.bias)))
        return scores, [*masks, ops.constant(x.bias >= HIDING)]
    for rest, penalty in (x.inputs, x.inputs[::-1]) if x.kind == "add" else ():
        if penalty.kind == "affine" and (mask := penalty.inputs[0]).is_mask:
            levels = np.broadcast_arrays(penalty.bias, penalty.bias + penalty.values)
            if np.all(
                (np.minimum(*levels) < HIDING)
                & ((np.maximum(*levels) < HIDING) | ~np.any(levels[0] * levels[1]))
            ):
                off, on = (level >= HIDING for level in levels)
                scores, masks = _hiding(rest)
                return scores, [*masks, ops.affine(mask, on.astype(float) - off, off)]
    return x, []


def _softmax(operation: Any, x: Node) -> Node:
    scores, masks = _hiding(x)
    keep = masks.pop() if masks else None
    for mask in masks:
        keep = keep and ops.binary("mul", keep, mask)
    return ops.softmax(
        scores, keep and ops.reshape(keep, ((1,) * len(x.shape) + keep.shape)[-len(x.shape) :])
    )


def _reduction(kind: str, operation: Any, x: Node, axes: Any) -> Node:
    axes = np.ravel(_constant(axes)).tolist()
    if kind == "min":
        return ops.affine(ops.reduce("max_pool", ops.affine(x, -1), axes), -1)
    made = ops.reduce("mean" if kind == "sum" else kind, x, axes)
    return ops.affine(made, x.size // made.size) if kind == "sum" else made


def _matmul(operation: Any, left: Node, right: Node) -> Node:
    names = ("transpose_a", "transpose_b") if operation.type == "MatMul" else ("adj_x", "adj_y")
    turn_left, turn_right = map(operation.get_attr, names)
    return ops.matmul(ops.swap(left) if turn_left else left, right if turn_right else ops.swap(right))


def _einsum(operation: Any, *operands: Node) -> Node:
    terms, _, result = operation.get_attr("equation").decode().partition("->")
    labels, spare = [], "0123456789"
    for term, x in zip((*terms.split(","), result), (*operands, operation.outputs[0]), strict=True):
        labels.append(term.replace("...", spare[len(spare) - len(x.shape) + len(term) - 3 :]))
    if len(operands) != 2 or any(len(set(one)) < len(one) for one in labels):
        raise Unsupported(f"Einsum {terms}->{result}")
    step = -1 if operands[0].kind == "constant" else 1
    (left, right), (own, other), result = operands[::step], labels[:2][::step], labels[2]
    shared = [one for one in result if one in own and one in other]
    summed = [one for one in own if one not in result]
    if set(summed) != set(other) - set(result):
        raise Unsupported(f"Einsum {terms}->{result}")

    def arranged(x: Node, names: str) -> tuple[Node, list[str], tuple[int, ...]]:
        free = [one for one in names if one not in (*shared, *summed)]
        x = ops.transpose(x, [names.index(one) for one in (*shared, *free, *summed)])
        sizes = x.shape[len(shared) : len(shared) + len(free)]
        rows = sizes if x is left and right.kind == "constant" and not shared else [math.prod(sizes)]
        depth = math.prod(x.shape[len(shared) + len(free) :])
        return ops.reshape(x, [*x.shape[: len(shared)], *(rows or [1]), depth]), free, sizes

    (first, rows, heights), (second, columns, widths) = arranged(left, own), arranged(right, other)
    product = ops.matmul(first, second)
    product = ops.reshape(product, [*product.shape[: len(shared)], *heights, *widths])
    return ops.transpose(product, [[*shared, *rows, *columns].index(one) for one in result])


def _window(operation: Any, size: Sequence[int]) -> Window:
    if operation.get_attr("data_format") != b"NHWC" or operation.get_attr("padding") == b"EXPLICIT":
        raise Unsupported(f"{operation.type} with channels first")
    dilation = operation.get_attr("dilations") if "dilations" in operation.node_def.attr else [1] * 4
    strides, padding = operation.get_attr("strides"), operation.get_attr("padding").decode()
    return Window(tuple(size), tuple(strides[1:3]), tuple(dilation[1:3]), padding)


def _convolution(operation: Any, x: Node, kernel: Any, dilation: tuple[int, ...] = ()) -> Node:
    window = _window(operation, _constant(kernel).shape[:2])
    window = replace(window, dilation=dilation or window.dilation)
    if operation.type != "Conv2D":
        return ops.windowed("depthwise", x, window, kernel.reshape(math.prod(window.size), -1))
    if kernel.shape[2] != x.shape[3]:
        raise Unsupported("a grouped convolution")
    return ops.windowed("conv", x, window, kernel.reshape(-1, kernel.shape[3]))


def dilated_convolution(operation: Any, values: Mapping[str, Any]) -> Any:
    """TensorFlow writes one as SpaceToBatchND, a plain convolution and this BatchToSpaceND."""
    chain = [operation]
    while len(chain) < 5 and chain[-1].type != "SpaceToBatchND" and chain[-1].inputs:
        chain.append(chain[-1].inputs[0].op)
    plain = [one for one in chain[1:-1] if one.type not in ("ExpandDims", "Squeeze")]
    if chain[-1].type != "SpaceToBatchND" or [one.type for one in plain] not in (
        ["Conv2D"],
        ["DepthwiseConv2dNative"],
    ):
        raise Unsupported
    x, gaps, margins, crops, kernel = (
        values[one.name] for one in (*chain[-1].inputs, operation.inputs[2], plain[0].inputs[1])
    )
    if isinstance(x, Exception):
        return x
    x = ops.pad(as_node(x), [(0, 0), *(margins - crops), *[(0, 0)] * (len(x.shape) - len(gaps) - 1)])
    x = ops.reshape(x, [x.shape[0], *(1, *x.shape[1:])[-3:]])
    made = _convolution(plain[0], x, kernel, (1, *gaps.tolist())[-2:])
    return ops.reshape(made, operation.outputs[0].shape)


def _pool(kind: str, operation: Any, x: Node) -> Node:
    return ops.windowed(kind, x, _window(operation, operation.get_attr("ksize")[1:3]))


def _span(picks: Array) -> range:
    step = int(picks[1] - picks[0]) if len(picks) > 1 else 1
    if step < 1 or (np.diff(picks) != step).any():
        raise Unsupported("a reversed slice")
    return range(int(picks[0]), int(picks[-1]) + 1, step)


def _slice(operation: Any, x: Node, *settings: Any) -> Node:
    """Slicing the positions themselves shows what all the masks of a StridedSlice come to."""
    places, settings = np.arange(x.size).reshape(x.shape), tuple(map(_constant, settings))
    masks = {name: operation.get_attr(name) for name in operation.node_def.attr if name.endswith("_mask")}
    kept = (tf.strided_slice if operation.type == "StridedSlice" else tf.slice)(places, *settings, **masks)
    indices = np.unravel_index(np.ravel(kept), x.shape)
    return ops.sliced(x, [_span(np.array(list(dict.fromkeys(one.tolist())))) for one in indices])


def _gather(operation: Any, table: Any, ids: Any, axis: Any = 0) -> Node:
    if isinstance(ids, Lookup) and isinstance(table, np.ndarray) and int(axis) % table.ndim == 0:
        return ops.gather(ids.ids, table[ids.table])
    if operation.get_attr("batch_dims") or not isinstance(ids, np.ndarray):
        raise Unsupported("a look-up by computed indices")
    runs = np.split(ids.ravel(), np.flatnonzero(np.diff(ids.ravel()) != 1) + 1)
    if len(runs) > MAX_RUNS:
        raise Unsupported("a selection of many pieces")
    return ops.concat([ops.part(as_node(table), int(axis), _span(run)) for run in runs], int(axis))


def _roll(operation: Any, x: Node, shifts: Any, axes: Any) -> Node:
    for shift, axis in zip(np.ravel(_constant(shifts)), np.ravel(axes), strict=True):
        cut, size = -int(shift) % x.shape[axis], x.shape[axis]
        x = ops.concat([ops.part(x, axis, span) for span in (range(cut, size), range(cut)) if span], axis)
    return x


def _split(operation: Any, x: Node, axis: Any) -> list[Node]:
    sizes = [1 if operation.type == "Unpack" else one.shape[int(axis)] for one in operation.outputs]
    return [ops.part(x, int(axis), range(*edges)) for edges in pairwise(accumulate(sizes, initial=0))]


def _pack(operation: Any, *parts: Any) -> Node:
    axis, shape = operation.get_attr("axis"), operation.outputs[0].shape.as_list()
    shape[axis] = 1
    return ops.concat([ops.reshape(as_node(one), shape) for one in parts], axis)


def _tile(operation: Any, x: Node, counts: Any) -> Node:
    for axis, count in enumerate(_constant(counts)):
        x = ops.concat([x] * count, axis)
    return x


def _broadcast(operation: Any, x: Node, shape: Any) -> Node:
    x = ops.reshape(x, ((1,) * len(shape) + x.shape)[-len(shape) :])
    return ops.broadcast(x, shape) if x.is_mask else _tile(operation, x, shape // x.shape)


def _pad(operation: Any, x: Node, margins: Any, filler: Any = 0) -> Node:
    if np.any(filler):
        raise Unsupported("padding with other values than 0")
    return ops.pad(x, _constant(margins))


def _bias(operation: Any, x: Node, bias: Any) -> Node:
    return _arithmetic("add", operation, x, bias)


# These get every input as it is.
_ANY_INPUTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2"), partial(_arithmetic, "add")),
    "Sub": partial(_arithmetic, "sub"),
    **dict.fromkeys(("Mul", "LogicalAnd"), _mul),
    **dict.fromkeys(("RealDiv", "DivNoNan"), _divide),
    "SquaredDifference": lambda op, *pair: ops.binary("mul", *[_arithmetic("sub", op, *pair)] * 2),
    "Maximum": partial(_extreme, 1),
    "Minimum": partial(_extreme, -1),
    "SelectV2": _select,
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(
        ("MatMul", "BatchMatMulV2", "BatchMatMulV3"), lambda op, *pair: _matmul(op, *map(as_node, pair))
    ),
    "Einsum": lambda op, *operands: _einsum(op, *map(as_node, operands)),
    "ConcatV2": lambda op, *inputs: ops.concat(list(map(as_node, inputs[:-1])), int(inputs[-1])),
    "Pack": _pack,
    "Split": lambda op, axis, x: _split(op, as_node(x), axis),
}
# These get a node first.
_NODE_FIRST: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), lambda op, x, *rest: x),
    "Transpose": lambda op, x, order: ops.transpose(x, (_constant(order) % len(x.shape)).tolist()),
    **dict.fromkeys(("Slice", "StridedSlice"), _slice),
    "SplitV": lambda op, x, sizes, axis: _split(op, x, axis),
    "Unpack": lambda op, x: _split(op, x, op.get_attr("axis")),
    "Roll": _roll,
    "Tile": _tile,
    "BroadcastTo": _broadcast,
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    "BiasAdd": _bias,
    "Cast": _cast,
    "Equal": partial(_comparison, np.equal),
    "NotEqual": partial(_comparison, np.not_equal),
    "Greater": partial(_comparison, np.greater),
    "LogicalNot": _not,
    "Neg": lambda op, x: ops.affine(x, -1),
    "Abs": _abs,
    "Square": lambda op, x: ops.binary("mul", x, x),
    "Sqrt": _sqrt,
    "Pow": _power,
    **{name: lambda op, x: ops.unary(op.type.lower(), x) for name in ("Rsqrt", "Sigmoid", "Tanh")},
    "Relu": lambda op, x: ops.relu(x),
    "Relu6": lambda op, x: ops.relu(x, 6.0),
    "LeakyRelu": lambda op, x: ops.unary("leaky_relu", x, op.get_attr("alpha")),
    "Elu": partial(_elu, 1.0, 1.0),
    "Selu": partial(_elu, _SELU_ALPHA, _SELU_SCALE),
    "Softplus": _softplus,
    "Softsign": lambda op, x: _divide(op, x, ops.affine(_abs(op, x), 1, 1)),
    "Softmax": _softmax,
    **{name: partial(_reduction, name.lower()) for name in ("Mean", "Min", "Sum")},
    **dict.fromkeys(("Any", "Max"), partial(_reduction, "max_pool")),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _convolution),
    "MaxPool": partial(_pool, "max_pool"),
    "AvgPool": partial(_pool, "avg_pool"),
}


def translated(operation: Any, inputs: Sequence[Any]) -> list[Node]:
    if operation.type in _NODE_FIRST:
        made = _NODE_FIRST[operation.type](operation, as_node(inputs[0]), *inputs[1:])
    elif operation.type in _ANY_INPUTS:
        made = _ANY_INPUTS[operation.type](operation, *inputs)
    else:
        raise Unsupported
    pairs = zip(made if isinstance(made, list) else [made], operation.outputs, strict=True)
    return [ops.reshape(node, tensor.shape) for node, tensor in pairs]
