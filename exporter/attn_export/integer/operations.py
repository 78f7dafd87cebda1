"""Make nodes. Each function works out the shape, and leaves out what would do nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attn_export.integer.graph import Node
from attn_export.quantize.plan import Window

MAX_RANK = 4  # of most kernels on TFLite Micro and the Ethos-U
MAX_JOINED = 10  # inputs of TFLite Micro's CONCATENATION


def _node(kind: str, inputs: Sequence[Node], shape: Sequence[int], option: Any = None, **more: Any) -> Node:
    return Node(kind, tuple(inputs), tuple(map(int, shape)), option, **more)


def constant(values: Any) -> Node:
    return Node("constant", (), np.shape(values), values=np.asarray(values, np.float32))


def unary(kind: str, x: Node, option: Any = None) -> Node:
    return _node(kind, [x], x.shape, option)


def _compact(values: Any) -> Any:
    """The smallest array that broadcasts to the same."""
    values = np.asarray(values, np.float64)
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    while values.ndim and len(values) == 1:
        values = values[0]
    return values


def affine(x: Node, scale: Any = 1.0, shift: Any = 0.0) -> Node:
    """x * scale + shift"""
    shape = np.broadcast_shapes(x.shape, np.shape(scale), np.shape(shift))
    if x.kind == "constant":
        return constant(np.broadcast_to(x.values * scale + shift, shape))
    if x.kind == "affine":
        x, scale, shift = x.inputs[0], x.values * scale, x.bias * scale + shift
    scale, shift = _compact(scale), _compact(shift)
    x = broadcast(x, shape) if np.broadcast_shapes(x.shape, scale.shape, shift.shape) != shape else x
    if (scale == 1).all() and not shift.any():
        return x
    return _node("affine", [x], shape, values=scale, bias=shift)


def is_scalar_affine(x: Node) -> bool:
    return x.kind == "affine" and not x.values.ndim and not x.bias.ndim


def _move(kind: str, x: Node, shape: Sequence[int], option: Any = None) -> Node:
    if is_scalar_affine(x):  # it goes last, where it may meet another, or a softmax
        return affine(_move(kind, x.inputs[0], shape, option), x.values, x.bias)
    return _node(kind, [x], shape, option)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    x = x.inputs[0] if x.kind == "reshape" and x.shape != tuple(shape) else x
    if x.kind == "constant":
        return constant(x.values.reshape(shape))
    return x if x.shape == tuple(shape) else _move("reshape", x, shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.kind == "transpose":
        x, order = x.inputs[0], [x.option[axis] for axis in order]
    if x.kind == "constant":
        return constant(x.values.transpose(order))
    shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if len(order) > MAX_RANK and len(moved) < len(order):
        squeezed = reshape(x, [size for size in x.shape if size > 1])
        return reshape(transpose(squeezed, [sorted(moved).index(axis) for axis in moved]), shape)
    return _move("transpose", x, shape, tuple(map(int, order)))


def swap(x: Node, first: int = -2, second: int = -1) -> Node:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


def sliced(x: Node, spans: Sequence[range]) -> Node:
    """`spans` has the indices to keep along each axis."""
    shape = tuple(map(len, spans))
    if x.kind == "constant":
        return constant(x.values[np.ix_(*spans)])
    if len(shape) > MAX_RANK:
        for axis, span in enumerate(spans):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            flat = reshape(x, [math.prod(before), x.shape[axis], math.prod(after)])
            x = reshape(part(flat, 1, span), [*before, len(span), *after])
        return x
    return x if list(spans) == list(map(range, x.shape)) else _move("slice", x, shape, tuple(spans))


def part(x: Node, axis: int, span: range) -> Node:
    spans = list(map(range, x.shape))
    spans[axis] = span
    return sliced(x, spans)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) > MAX_JOINED:
        return concat(
            [concat(parts[at : at + MAX_JOINED], axis) for at in range(0, len(parts), MAX_JOINED)], axis
        )
    shape = list(parts[0].shape)
    shape[axis] = sum(one.shape[axis] for one in parts)
    return _node("concat", parts, shape, axis % len(shape)) if parts[1:] else parts[0]


def pad(x: Node, margins: Any) -> Node:
    margins = np.asarray(margins)
    return _node("pad", [x], x.shape + margins.sum(1), margins.tolist()) if margins.any() else x


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    return binary("masked", x, constant(np.ones(shape)))


def binary(kind: str, left: Node, right: Node) -> Node:
    """ "add", "sub" or "mul"; or "masked", which multiplies by a mask."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    kept = [axis for axis, size in enumerate(shape) if size > 1 or len(shape) <= MAX_RANK]
    left, right = (
        reshape(one, [((1,) * len(shape) + one.shape)[axis - len(shape)] for axis in kept])
        for one in (left, right)
    )
    if kind == "mul" and (left.is_mask or right.is_mask):
        kind, (left, right) = "masked", (left, right) if right.is_mask else (right, left)
    made = _node(kind, [left, right], [shape[axis] for axis in kept])
    return reshape(made, shape)


def relu(x: Node, ceiling: float = math.inf) -> Node:
    return replace(unary("relu", x), ceiling=ceiling)


def linear(x: Node, kernel: Any, bias: Any = 0.0) -> Node:
    bias = np.broadcast_to(bias, kernel.shape[1]).astype(np.float64)
    return _node("linear", [x], [*x.shape[:-1], len(bias)], values=kernel.astype(np.float64), bias=bias)


def windowed(kind: str, x: Node, window: Window, kernel: Any = None) -> Node:
    """A convolution or a pooling of [batch, height, width, channels]."""
    sides = [
        (side + sum(margin) - (size - 1) * gap - 1) // step + 1
        for side, margin, size, step, gap in zip(
            x.shape[1:3], window.margins(x.shape), window.size, window.strides, window.dilation, strict=True
        )
    ]
    if kernel is None:
        return _node(kind, [x], [x.shape[0], *sides, x.shape[3]], window)
    if kind == "conv" and window.size == window.strides == (1, 1):
        return linear(x, kernel)
    shape, bias = [x.shape[0], *sides, kernel.shape[1]], np.zeros(kernel.shape[1])
    return _node(kind, [x], shape, window, values=kernel.astype(np.float64), bias=bias)


def matmul(left: Node, right: Node) -> Node:
    """[..., m, k] and [..., n, k] -> [..., m, n]. TFLite Micro keeps a copy of any other right side."""
    if right.kind == "constant" and math.prod(right.shape[:-2]) == 1 and len(right.shape) <= len(left.shape):
        return linear(left, right.values.reshape(right.shape[-2:]).T)
    lead = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if left.shape[-2] == 1 < right.shape[-2]:  # the Ethos-U takes a pass for each row on the right
        return swap(matmul(right, left))
    return _node("matmul", [left, right], [*lead, left.shape[-2], right.shape[-2]])


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """ "mean" or "max_pool" over some axes, which stay with a size of 1."""
    axes = sorted({int(axis) % len(x.shape) for axis in axes if x.shape[axis] > 1})
    if not axes:
        return x
    first, shape = axes[0], [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    last = next(axis for axis in range(first, len(shape)) if axis + 1 not in axes)
    outer, count = math.prod(x.shape[:first]), math.prod(x.shape[first : last + 1])
    inner = x.size // outer // count
    if kind == "max_pool":
        done = windowed(kind, reshape(x, [1, outer, count, inner]), Window((1, count)))
    elif inner == 1:
        done = linear(reshape(x, [*x.shape[:first], count]), np.full((count, 1), 1 / count))
    else:
        done = _node(kind, [reshape(x, [outer, count, inner])], [outer, 1, inner])
    return reduce(kind, reshape(done, [*shape[: last + 1], *x.shape[last + 1 :]]), axes)


def softmax(x: Node, keep: Node | None = None) -> Node:
    """Over the last axis, of the values that `keep` marks. The option is a factor on `x`."""
    return _node("softmax", [x, *([keep] if keep else [])], x.shape, 1.0)


def gather(ids: Node, table: Any) -> Node:
    return _node("gather", [ids], [*ids.shape, *table.shape[1:]], values=table.astype(np.float64))
