"""Convolutions and pooling. Along time they run as they are, on the rows that the new windows cover."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from attn_export.quantize.plan import Window
from attn_export.streaming import history
from attn_export.streaming.step import Step
from attn_export.streaming.values import MIXES, CannotStream, Chunk, LooksAhead, Static, Value

_KINDS = ("AvgPool", "Conv2D", "DepthwiseConv2dNative", "MaxPool")


def _window_of(operation: Any) -> Window:
    if operation.get_attr("data_format") != b"NHWC" or operation.get_attr("padding") == b"EXPLICIT":
        raise CannotStream("it is channels-first, or lists its own padding")
    is_pooling = len(operation.inputs) == 1
    size = operation.get_attr("ksize")[1:3] if is_pooling else operation.inputs[1].shape[:2]
    dilation = (1, 1) if is_pooling else operation.get_attr("dilations")[1:3]
    strides, padding = operation.get_attr("strides")[1:3], operation.get_attr("padding").decode()
    return Window(tuple(size), tuple(strides), tuple(dilation), padding)


def sliding(step: Step, operation: Any, values: Sequence[Value], window: Window | None = None) -> list[Value]:
    """On [batch, height, width, channels]. If time is the batch, each position is an image of its own."""
    (chunk, *kernel), window, shape = (
        values,
        window or _window_of(operation),
        tuple(operation.outputs[0].shape),
    )
    fixed = [step.static(one) for one in kernel if isinstance(one, Static)]
    if not isinstance(chunk, Chunk) or len(fixed) < len(kernel) or chunk.axis == 3:
        raise CannotStream(MIXES)
    if chunk.axis:
        size, stride, gap = (one[chunk.axis - 1] for one in (window.size, window.strides, window.dilation))
        if any(window.margins(chunk.shape)[chunk.axis - 1]):
            raise LooksAhead("padding='same' gives each position the inputs after it")
        if (size, stride) != (1, 1):
            starts = range(0, shape[chunk.axis] * stride, stride)
            chunk = history.windows(step, chunk, starts, (size - 1) * gap + 1)
    (result,) = step.graph.retrace(operation, [chunk.tensor, *fixed], step.dialect)
    return [replace(chunk, tensor=result, shape=shape)]


RULES = dict.fromkeys(_KINDS, sliding)
