"""Stock layers that are no sites, and whose own operations hide what they do along the sequence."""

from __future__ import annotations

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
_RECURRENT = (
    layers.RNN,
    layers.SimpleRNN,
    layers.LSTM,
    layers.GRU,
    layers.ConvLSTM1D,
    layers.ConvLSTM2D,
    layers.ConvLSTM3D,
)


def _taps(layer: Any, x: Tensor) -> Tensor:
    """[batch, seq, channels] -> [batch, seq, taps, channels]"""
    (size,), (gap,) = layer.kernel_size, layer.dilation_rate
    reach = (size - 1) * gap
    x = tf.pad(x, [(0, 0), (reach, 0), (0, 0)]) if layer.padding == "causal" else x
    return tf.stack([x[:, tap * gap : x.shape[1] - reach + tap * gap] for tap in range(size)], 2)


def _by_groups(taps: Tensor, kernel: Tensor, groups: int) -> Tensor:
    """`kernel` is [taps, channels of a group, filters]."""
    batch, length, size, _ = taps.shape
    split = tf.reshape(taps, [batch, length, size, groups, -1])
    y = tf.einsum("btkgc,kcgf->btgf", split, tf.reshape(kernel, [*kernel.shape[:2], groups, -1]))
    return tf.reshape(y, [batch, length, -1])


def _convolution(layer: Any, inputs: Tensor) -> Tensor:
    taps = _taps(layer, inputs)
    if isinstance(layer, layers.Conv1D):
        y = _by_groups(taps, layer.kernel, layer.groups)
    else:
        is_separable = isinstance(layer, layers.SeparableConv1D)
        kernel = layer.depthwise_kernel if is_separable else layer.kernel
        y = _by_groups(taps, tf.reshape(kernel, [kernel.shape[0], 1, -1]), inputs.shape[-1])
        y = tf.matmul(y, layer.pointwise_kernel[0]) if is_separable else y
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
        if _is_stock(layer, layers.Conv1D, layers.DepthwiseConv1D, layers.SeparableConv1D):
            is_valid = layer.padding != "same" or layer.kernel_size == (1,)
            if is_valid and layer.strides == (1,) and layer.data_format == "channels_last":
                yield layer, partial(_convolution, layer)
        elif _is_stock(layer, layers.TimeDistributed):
            yield layer, partial(_distributed, layer)
        elif _is_stock(layer, *_RECURRENT):
            yield layer, partial(_recurrent, dialect, layer)
