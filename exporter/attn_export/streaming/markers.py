"""Trace the planned model with its planned operations left as marks, so that a step can redo them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from attn_export.model import scores
from attn_export.model.original import Tensor
from attn_export.model.tracing import ancestors
from attn_export.quantize.plan import Norm, Projection, Stored, Window
from attn_export.sites.dialect import Dialect, Operand, Step, windows_of

MARK = "PyFuncStateless"  # TensorFlow infers nothing about it, and its `token` can hold a number


@dataclass(frozen=True)
class Recurrence:
    step: Step
    sequences: int  # how many of the inputs are those; the others are its start
    weights: int

    def run(self, dialect: Dialect, *inputs: Tensor) -> list[Tensor]:
        outputs, last = dialect.recur(
            self.step, inputs[: self.sequences], inputs[self.sequences :], self.weights
        )
        return [outputs, *last]


@dataclass(frozen=True)
class Mark:
    run: Callable[..., Any]  # (a dialect, *inputs) -> its outputs, for inputs of any length
    recurrence: Recurrence | None = None
    window: Window | None = None  # of a convolution over [batch, height, width, channels]


class MarkerDialect(Dialect):
    def __init__(self, target: Dialect, streamed: Collection[str]) -> None:
        """`streamed` names the placeholders of the inputs that come a position at a time."""
        self.padding_score, self.future_score = target.padding_score, target.future_score
        self.native = target.native
        self.marks: list[Mark] = []
        self.streamed = streamed
        self.history: dict[
            Any, int
        ] = {}  # the operations of sliding-window attention -> how far back it sees

    def mark_of(self, operation: Any) -> Mark:
        return self.marks[int(operation.get_attr("token"))]

    def _marked(self, mark: Mark, inputs: Sequence[Tensor], *shapes: Any) -> list[Tensor]:
        self.marks.append(mark)
        token, types = str(len(self.marks) - 1), [tf.float32] * len(shapes)
        outputs = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=types)
        for output, shape in zip(outputs, shapes, strict=True):
            output.set_shape(shape)
        return list(outputs)

    def _deferred(self, method: str, x: Tensor, shape: Any, *settings: Any) -> Tensor:
        return self._marked(Mark(lambda dialect, x: getattr(dialect, method)(x, *settings)), [x], shape)[0]

    def _is_streamed(self, *tensors: Tensor) -> bool:
        return any(operation.name in self.streamed for operation in ancestors(tensors))

    def project(self, x: Tensor, projection: Projection, keep: Tensor | None = None) -> Tensor:
        shape = [*x.shape[:-1], len(projection.bias)]
        return self._deferred("project", x if keep is None else x * keep, shape, projection)

    def look_up(self, ids: Tensor, table: Stored) -> Tensor:
        return self._deferred("look_up", ids, [*ids.shape, len(table.values)], table)

    def look_up_tied(self, ids: Tensor, projection: Projection, width: int) -> Tensor:
        return self._deferred("look_up_tied", ids, [*ids.shape, width], projection, width)

    def normalize(self, x: Tensor, norm: Norm, epsilon: float) -> Tensor:
        return self._deferred("normalize", x, x.shape, norm, epsilon)

    def gelu(self, x: Tensor, is_tanh: bool, exact: bool) -> Tensor:
        return self._deferred("gelu", x, x.shape, is_tanh, exact)

    def convolve(self, x: Tensor, projection: Projection, window: Window) -> Tensor:
        def run(dialect: Dialect, x: Tensor) -> Tensor:
            if x.shape.is_fully_defined():
                return dialect.convolve(x, projection, window)
            return dialect.multiply(windows_of(x, window), projection)

        shape = [*windows_of(x, window).shape[:-1], len(projection.bias)]
        return self._marked(Mark(run, window=window), [x], shape)[0]

    def attend(
        self, operands: Sequence[Operand], layout: scores.HeadLayout, mask: scores.Mask, whole: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Attention to an input that is given whole keeps the format's own fast form."""
        tensors = [operand.x for operand in operands]
        is_plain = layout.is_plain and not mask.tensors and all(one.keep is None for one in operands)
        if whole or not is_plain or self._is_streamed(*tensors):
            graph = tensors[0].graph
            before = graph.num_operations()
            results = super().attend(operands, layout, mask, whole=True)
            if mask.history is not None:
                self.history |= dict.fromkeys(graph.get_operations()[before:], mask.history)
            return results

        def run(dialect: Dialect, *given: Tensor) -> Any:
            own = [replace(operand, x=x) for operand, x in zip(operands, given, strict=True)]
            return dialect.attend(own, layout, mask, whole)[::2]

        (batch, queries, _), keys, width = tensors[0].shape, tensors[-1].shape[1], operands[-1].widths[-1]
        shapes = [batch, queries, width], [batch, layout.heads, keys, width // layout.heads]
        context, value = self._marked(Mark(run), tensors, *shapes)
        return context, None, value

    def mean_value(self, value: Tensor) -> Tensor:
        """It would take in the future, so a stream refuses the padding that asks for it."""
        return (
            tf.zeros([*value.shape[:2], value.shape[3]])
            if self._is_streamed(value)
            else super().mean_value(value)
        )

    def recur(
        self, step: Step, by_step: Sequence[Tensor], start: Sequence[Tensor], weights: int
    ) -> tuple[Tensor, Sequence[Tensor]]:
        steps, batch = by_step[0].shape[:2]
        shapes = [batch, steps, math.prod(start[0].shape[1:])], *(one.shape for one in start)
        recurrence = Recurrence(step, len(by_step), weights)
        outputs, *last = self._marked(Mark(recurrence.run, recurrence), [*by_step, *start], *shapes)
        return outputs, last
