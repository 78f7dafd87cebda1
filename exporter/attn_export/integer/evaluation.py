"""What each kind of node computes, in float. Tensors here have one more axis, in front, for the samples."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.integer.graph import IntegerGraph, Node
from attn_export.model.original import Tensor, Tensors
from attn_export.sites.dialect import windows_of
from attn_runtime.arrays import Array, Arrays

HIDDEN = -1e30
QUICK_GELU = 1.773  # x * sigmoid(this * x) is within 0.014 of GELU
# For u <= 0, sigmoid(SLOPE * u - SHIFT) follows exp(u) to 0.4% of its top. A larger shift is closer, but
# leaves so few steps that the runtimes' tables, which differ by one, would give different answers.
EXP_SLOPE, EXP_SHIFT = 1.041, 2.7


def images(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, *x.shape[-3:]])


def rows_of(node: Node, x: Tensor) -> Array:
    """What a linear or a convolution multiplies with its kernel: [samples, tokens, the kernel's rows]."""
    rows = x if node.kind == "linear" else windows_of(images(x), node.option)
    return np.asarray(rows).reshape(len(x), -1, len(node.values))


def _floats(values: Any) -> Tensor:
    return tf.constant(values, tf.float32)


def _windowed(node: Node, x: Tensor) -> Tensor:
    window, x = node.option, images(x)
    if node.values is None:
        pool = tf.nn.max_pool2d if node.kind == "max_pool" else tf.nn.avg_pool2d
        return pool(x, window.size, window.strides, window.padding)
    kernel = _floats(node.values.reshape(*window.size, x.shape[-1], -1))
    if node.kind == "conv":
        # Without oneDNN, conv2d has no gradient for a dilation.
        return tf.nn.convolution(x, kernel, window.strides, window.padding, dilations=window.dilation)
    # TensorFlow's depthwise kernel takes only equal strides.
    y = tf.nn.depthwise_conv2d(
        tf.pad(x, [(0, 0), *window.margins(x.shape), (0, 0)]), kernel, [1] * 4, "VALID", None, window.dilation
    )
    return y[:, :: window.strides[0], :: window.strides[1]]


def softmax(node: Node, x: Tensor, keep: Tensor | None = None, floor: float = HIDDEN) -> Tensor:
    """A hidden score is `floor`, as an integer cannot be minus infinity."""
    return tf.nn.softmax(node.option * (x if keep is None else tf.where(keep > 0, x, floor)))


def _sigmoid(node: Node, x: Tensor) -> Tensor:
    """Its option may name the function that it stands for. That is the reference, so its error is counted."""
    if node.option == "gelu":
        return tf.math.erfc(x * (-(0.5**0.5) / QUICK_GELU)) / 2
    if node.option == "exp":
        return tf.exp((tf.minimum(x, 0) + EXP_SHIFT) / EXP_SLOPE) / (1 + math.exp(EXP_SHIFT))
    return tf.sigmoid(x)


def _norm(node: Node, x: Tensor) -> Tensor:
    epsilon, centres = node.option
    x = x - tf.reduce_mean(x, -1, keepdims=True) if centres else x
    return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + epsilon)


def _attention(node: Node, query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None = None) -> Tensor:
    query, key, value = (tf.reshape(one, [*one.shape[:-1], node.option, -1]) for one in (query, key, value))
    scores = tf.einsum("sbqhd,sbkhd->sbhqk", query, key)
    weights = tf.nn.softmax(scores) if keep is None else tf.nn.softmax(scores + (1 - keep) * HIDDEN) * keep
    return tf.einsum("sbhqk,sbkhd->sbqhd", weights, value)


def _concat(node: Node, *parts: Tensor) -> Tensor:
    samples = max(len(one) for one in parts)  # a constant has one
    return tf.concat([tf.broadcast_to(one, [samples, *one.shape[1:]]) for one in parts], node.option + 1)


def _slice(node: Node, x: Tensor) -> Tensor:
    return x[(..., *(slice(one.start, one.stop, one.step) for one in node.option))]


_KINDS: dict[str, Callable[..., Tensor]] = {
    # These four are lowered to the others before any rounding.
    "affine": lambda node, x: x * _floats(node.values),
    "attention": _attention,  # Q, K, V and perhaps a mask; the option counts the heads
    "gelu": lambda node, x: tf.nn.gelu(x, approximate=node.option),
    "norm": _norm,
    "constant": lambda node: _floats(node.values[None]),
    "gather": lambda node, ids: tf.gather(_floats(node.values), tf.cast(ids, tf.int32)),
    "linear": lambda node, x: tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), _floats(node.values)),
    **dict.fromkeys(("conv", "depthwise", "max_pool", "avg_pool"), _windowed),
    "matmul": lambda node, left, right: tf.matmul(left, right, transpose_b=True),
    "add": lambda node, left, right: left + right,
    "sub": lambda node, left, right: left - right,
    **dict.fromkeys(("mul", "masked"), lambda node, left, right: left * right),
    "mean": lambda node, x: tf.reduce_mean(x, 2),
    "softmax": softmax,
    "sigmoid": _sigmoid,
    "tanh": lambda node, x: tf.tanh(x),
    "rsqrt": lambda node, x: tf.math.rsqrt(tf.maximum(x, 1e-30)),
    "leaky_relu": lambda node, x: tf.nn.leaky_relu(x, node.option),
    # `requantize` has a ceiling if it is there to cut off large values.
    **dict.fromkeys(("input", "ids", "relu", "requantize", "reshape"), lambda node, x: x),
    "transpose": lambda node, x: tf.transpose(x, [0, *np.add(node.option, 1)]),
    "slice": _slice,
    "concat": _concat,
    "pad": lambda node, x: tf.pad(x, [(0, 0), *node.option]),
}


def compute(node: Node, *inputs: Tensor) -> Tensor:
    y = tf.reshape(_KINDS[node.kind](node, *inputs), [-1, *node.shape])
    y = y if node.bias is None else y + _floats(node.bias)
    if node.ceiling is None:
        return y
    return tf.nn.relu(y) if np.isinf(node.ceiling) else tf.minimum(tf.nn.relu(y), node.ceiling)


def evaluate(
    graph: IntegerGraph, feed: Arrays, step: Callable[..., Any] = compute
) -> Iterator[tuple[Node, Any]]:
    """Each node with its value, which `step` makes. Values are dropped after their last use."""
    values: dict[Node, Any] = {}
    uses = Counter(source for node in graph.nodes for source in node.inputs)
    for node in graph.nodes:
        if node.kind in ("input", "ids"):
            values[node] = step(node, _floats(feed[node.option]))
        else:
            values[node] = step(node, *(values[source] for source in node.inputs))
        yield node, values[node]
        uses.subtract(node.inputs)
        for source in node.inputs:
            if not uses[source]:
                values.pop(source, None)


def results(graph: IntegerGraph, feed: Arrays, step: Callable[..., Any] = compute) -> Tensors:
    values = {node: value for node, value in evaluate(graph, feed, step) if None in graph.readers[node]}
    return {name: values[node] for name, node in graph.outputs.items()}
