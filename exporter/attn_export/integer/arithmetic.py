"""TensorFlow's operators on single values, and softmax, as nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import Node
from attn_runtime.arrays import Array

HIDING = -1e3  # a score that is lowered by more gets no weight
_HUGE = 1e9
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


def known(value: Any) -> Array:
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
    if known(exponent).size > 1 or exponent.item() not in powers:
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
    off, on = (compare(level, known(other)).astype(float) for level in (0, 1))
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


ANY_INPUTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), partial(_arithmetic, "add")),
    "Sub": partial(_arithmetic, "sub"),
    **dict.fromkeys(("Mul", "LogicalAnd"), _mul),
    **dict.fromkeys(("RealDiv", "DivNoNan"), _divide),
    "SquaredDifference": lambda op, *pair: ops.binary("mul", *[_arithmetic("sub", op, *pair)] * 2),
    "Maximum": partial(_extreme, 1),
    "Minimum": partial(_extreme, -1),
    "SelectV2": _select,
}
NODE_FIRST: dict[str, Callable[..., Any]] = {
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
}
