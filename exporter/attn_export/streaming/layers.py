"""Stock layers that are no sites, and whose own operations hide what they do along the sequence."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.patches import walk
from attn_export.sites.dialect import Dialect
from attn_export.sites.recurrent import run_recurrence

layers = keras.layers
_PLAIN = (layers.Conv1D, layers.Conv2D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_RECURRENT = (
    layers.RNN,
    layers.SimpleRNN,
    layers.LSTM,
    layers.GRU,
    layers.ConvLSTM1D,
    layers.ConvLSTM2D,
    layers.ConvLSTM3D,
)


def _grouped(layer: Any, inputs: Tensor) -> Tensor:
    """A Conv1D with groups, which Keras hides in a compiled function."""
    (size,), (gap,), (stride,), groups = layer.kernel_size, layer.dilation_rate, layer.strides, layer.groups
    reach = (size - 1) * gap
    x = tf.pad(inputs, [(0, 0), (reach, 0), (0, 0)]) if layer.padding == "causal" else inputs
    taps = tf.stack([x[:, tap * gap : x.shape[1] - reach + tap * gap : stride] for tap in range(size)], 2)
    split, kernel = tf.reshape(taps, [*taps.shape[:3], groups, -1]), layer.kernel
    y = tf.einsum("btkgc,kcgf->btgf", split, tf.reshape(kernel, [*kernel.shape[:2], groups, -1]))
    y = tf.reshape(y, [*y.shape[:2], -1])
    return layer.activation(y if layer.bias is None else y + layer.bias)


def _dilated(layer: Any, inputs: Tensor) -> Tensor:
    """A convolution with gaps, for which TensorFlow would move positions into the batch."""
    is_separable, is_1d = isinstance(layer, _SEPARABLE), len(inputs.shape) == 3
    kernel = layer.depthwise_kernel if is_separable else layer.kernel
    if layer.padding == "causal":
        inputs = tf.pad(inputs, [(0, 0), ((layer.kernel_size[0] - 1) * layer.dilation_rate[0], 0), (0, 0)])
    y = (tf.raw_ops.Conv2D if isinstance(layer, _PLAIN) else tf.raw_ops.DepthwiseConv2dNative)(
        input=tf.expand_dims(inputs, 1) if is_1d else inputs,
        filter=tf.expand_dims(kernel, 0) if is_1d else kernel,
        strides=[1] * 4,
        padding="SAME" if layer.padding == "same" else "VALID",
        dilations=[1, *(1, *layer.dilation_rate)[-2:], 1],
    )
    y = tf.squeeze(y, 1) if is_1d else y
    if is_separable:
        y = tf.matmul(y, tf.reshape(layer.pointwise_kernel, [-1, layer.filters]))
    return layer.activation(y if layer.bias is None else y + layer.bias)


def _dense(layer: Any, call: Callable[..., Tensor], inputs: Tensor, training: Any = None) -> Tensor:
    """Keras would flatten the axes before the last, which in additive attention are queries and keys."""
    if len(inputs.shape) < 4:
        return call(inputs)
    y = tf.matmul(inputs, layer.kernel)
    return layer.activation(y if layer.bias is None else y + layer.bias)


def _distributed(layer: Any, inputs: Tensor, training: Any = None, mask: Any = None) -> Tensor:
    y = layer.layer(tf.reshape(inputs, [-1, *inputs.shape[2:]]))
    return tf.reshape(y, [*inputs.shape[:2], *y.shape[1:]])


def _recurrent(
    dialect: Dialect,
    layer: Any,
    sequences: Tensor,
    initial_state: Any = None,
    mask: Any = None,
    training: Any = None,
) -> Any:
    """Inputs and states may be images or matrices. They are vectors outside the cell."""
    batch, length, *frame = sequences.shape
    start = layer.get_initial_state(batch) if initial_state is None else initial_state
    states, made = keras.tree.flatten(start), layer.compute_output_shape(sequences.shape)
    shape = (made[0] if layer.return_state else made)[2 if layer.return_sequences else 1 :]

    def advance(dialect: Dialect, given: Sequence[Tensor], flat: Sequence[Tensor]) -> list[Tensor]:
        before = [tf.reshape(one, like.shape) for one, like in zip(flat, states, strict=True)]
        results = layer.cell(
            tf.reshape(given[0], [batch, *frame]), keras.tree.pack_sequence_as(start, before)
        )
        return [tf.reshape(one, [*given[0].shape[:-1], -1]) for one in keras.tree.flatten(results)]

    rows, first = tf.reshape(sequences, [batch, length, -1]), [tf.reshape(one, [batch, -1]) for one in states]
    results = run_recurrence(layer, dialect, advance, [rows], first, mask, math.prod(shape), weights=0)
    output, *last = keras.tree.flatten(results)
    output = tf.reshape(output, [*output.shape[:-1], *shape])
    last = [tf.reshape(one, like.shape) for one, like in zip(last, states, strict=False)]
    return (output, *last) if layer.return_state else output


def _is_stock(layer: Any, *kinds: Any) -> bool:
    return any(isinstance(layer, kind) and type(layer).call is kind.call for kind in kinds)


def streamable_calls(root: Any, dialect: Dialect) -> Iterator[tuple[Any, Callable[..., Any]]]:
    for layer in walk(root).values():
        is_channels_last = getattr(layer, "data_format", None) == "channels_last"
        if is_channels_last and _is_stock(layer, layers.Conv1D) and layer.groups > 1:
            if layer.padding != "same" or layer.kernel_size == (1,):
                yield layer, partial(_grouped, layer)
        elif (
            is_channels_last
            and _is_stock(layer, *_PLAIN, *_DEPTHWISE, *_SEPARABLE)
            and max(layer.dilation_rate) > 1
        ):
            yield layer, partial(_dilated, layer)
        elif _is_stock(layer, layers.Dense):
            yield layer, partial(_dense, layer, layer.call)
        elif _is_stock(layer, layers.TimeDistributed):
            yield layer, partial(_distributed, layer)
        elif _is_stock(layer, *_RECURRENT):
            yield layer, partial(_recurrent, dialect, layer)
