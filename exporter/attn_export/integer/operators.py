"""TensorFlow's operators as nodes: products, reductions and moves. One in no table has no integer form."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.integer import arithmetic
from attn_export.integer import operations as ops
from attn_export.integer.arithmetic import Lookup, Unsupported, as_node, known
from attn_export.integer.graph import Node
from attn_export.quantize.plan import Window
from attn_runtime.arrays import Array

MAX_RUNS = 64  # of neighbouring indices, in one selection


def _reduction(kind: str, operation: Any, x: Node, axes: Any) -> Node:
    axes = np.ravel(known(axes)).tolist()
    if kind == "min":
        return ops.affine(ops.reduce("max_pool", ops.affine(x, -1), axes), -1)
    made = ops.reduce("mean" if kind == "sum" else kind, x, axes)
    return ops.affine(made, x.size // made.size) if kind == "sum" else made


def _matmul(operation: Any, *operands: Any) -> Node:
    left, right = map(as_node, operands)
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
    window = _window(operation, known(kernel).shape[:2])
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
    places, settings = np.arange(x.size).reshape(x.shape), tuple(map(known, settings))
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


def _split(operation: Any, x: Node, axis: Any) -> list[Node]:
    sizes = [1 if operation.type == "Unpack" else one.shape[int(axis)] for one in operation.outputs]
    return [ops.part(x, int(axis), range(*edges)) for edges in pairwise(accumulate(sizes, initial=0))]


def _pack(operation: Any, *parts: Any) -> Node:
    axis, shape = operation.get_attr("axis"), operation.outputs[0].shape.as_list()
    shape[axis] = 1
    return ops.concat([ops.reshape(as_node(one), shape) for one in parts], axis)


def _tile(operation: Any, x: Node, counts: Any) -> Node:
    for axis, count in enumerate(known(counts)):
        x = ops.concat([x] * count, axis)
    return x


def _broadcast(operation: Any, x: Node, shape: Any) -> Node:
    x = ops.reshape(x, ((1,) * len(shape) + x.shape)[-len(shape) :])
    return ops.broadcast(x, shape) if x.is_mask else _tile(operation, x, shape // x.shape)


def _pad(operation: Any, x: Node, margins: Any, filler: Any = 0) -> Node:
    if np.any(filler):
        raise Unsupported("padding with other values than 0")
    return ops.pad(x, known(margins))


# These get every input as it is.
_ANY_INPUTS: dict[str, Callable[..., Any]] = {
    **arithmetic.ANY_INPUTS,
    "GatherV2": _gather,
    "ResourceGather": _gather,
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": lambda op, *operands: _einsum(op, *map(as_node, operands)),
    "ConcatV2": lambda op, *inputs: ops.concat(list(map(as_node, inputs[:-1])), int(inputs[-1])),
    "Pack": _pack,
    "Split": lambda op, axis, x: _split(op, as_node(x), axis),
}
# These get a node first.
_NODE_FIRST: dict[str, Callable[..., Any]] = {
    **arithmetic.NODE_FIRST,
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), lambda op, x, *rest: x),
    "Transpose": lambda op, x, order: ops.transpose(x, (known(order) % len(x.shape)).tolist()),
    **dict.fromkeys(("Slice", "StridedSlice"), _slice),
    "SplitV": lambda op, x, sizes, axis: _split(op, x, axis),
    "Unpack": lambda op, x: _split(op, x, op.get_attr("axis")),
    "Tile": _tile,
    "BroadcastTo": _broadcast,
    **dict.fromkeys(("Pad", "PadV2"), _pad),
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
