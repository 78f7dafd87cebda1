"""What stands in a step for each tensor of the whole sequence."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor
from attn_runtime.arrays import Array
from attn_runtime.bundle.hops import Pace

MIXES = "it mixes positions, and not by attention, a convolution or a recurrence"
BY_PLACE = "it has a weight of its own for each position, so a shorter sequence has no answer"


class CannotStream(Exception):
    """Its text says what the operation does. Whoever catches it names the layer."""


class LooksAhead(CannotStream):
    def __init__(self, reason: str, operation: Any = None) -> None:
        """`operation` is the one at fault, if that is an earlier one."""
        super().__init__(reason)
        self.operation = operation


@dataclass(frozen=True)
class Clock:
    """A time axis: its length on the whole sequence, and when each of its positions is complete."""

    length: int
    pace: Pace

    @property
    def end(self) -> int:
        """The readings that complete its last position."""
        return self.pace.first + (self.length - 1) * self.pace.stride


@dataclass(frozen=True)
class Static:
    """A tensor that is known before the first position: a constant, or made from unstreamed inputs."""

    source: Tensor  # in the whole sequence's graph
    constant: Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape if self.constant is None else self.constant.shape)


@dataclass(frozen=True)
class Answer(Static):
    """A summary of the sequence so far, such as its mean. Like a static tensor, it has no time axis."""

    tensor: Tensor


@dataclass(frozen=True)
class Chunk:
    """The new positions' part of a tensor that has one time axis."""

    tensor: Tensor
    shape: tuple[int, ...]  # on the whole sequence
    axis: int
    clock: Clock
    inner: int = 1  # if a reshape merged time with later axes, how many entries each position has
    lead: int = 0  # how many earlier positions it has before the new ones
    # If it has every position so far, the operation that needed them. Only a summary may follow.
    whole_for: Any = None

    def part(self, start: int | None, stop: int | None, step: int | None = None) -> Tensor:
        """Some of its tensor's rows."""
        return self.tensor[(slice(None),) * self.axis + (slice(start, stop, step),)]

    def require_current(self) -> None:
        if self.whole_for is not None:
            raise LooksAhead("each position gets a summary of the whole sequence", self.whole_for)

    def require_own_axis(self) -> None:
        self.require_current()
        if self.shape[self.axis] != self.clock.length:
            raise CannotStream("it works along a sequence that is merged with another axis")


@dataclass(frozen=True)
class Scores:
    """The new queries' rows of a tensor with an axis of queries and one of keys: scores, weights or a mask.

    Both lengths are open, and a file can reshape only one open length without arithmetic on shapes. So
    the parts keep one layout, [1, key heads, group * new, keys], and reshapes only rearrange `heads`.
    """

    parts: tuple[Tensor, ...]  # against the cache, and against the new positions
    heads: Array  # the tensor's shape, without the lengths; each entry is an index into key heads x group
    axes: tuple[int, int]  # of queries and keys
    clock: Clock
    group: int = 1  # the query heads that share a key head are rows of one product

    @property
    def count(self) -> int:
        return int(self.parts[0].shape[1]) * self.group


type Value = Static | Chunk | Scores
Arrange = Callable[[Tensor], Tensor]


def opened(shape: Sequence[Any], axis: int) -> list[int]:
    """A shape for `tf.reshape`, with any length along this axis."""
    return [-1 if at == axis else int(size) for at, size in enumerate(shape)]


def time_axis_after_reshape(
    before: Sequence[int], axis: int, inner: int, length: int, after: Sequence[int]
) -> tuple[int, int]:
    """Where a reshape puts a time axis of this length: the new axis, and the new `inner`."""
    stride = inner * math.prod(before[axis + 1 :])
    for at in range(len(after)):
        behind = math.prod(after[at + 1 :])
        if stride % behind == 0 and after[at] * behind % (stride * length) == 0:
            return at, stride // behind
    raise CannotStream("it reshapes the sequence, and not into patches of whole positions")


def moved(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else tf.transpose(tensor, list(order))


def constant_of(value: Any) -> Any:
    """An operation's setting, such as an axis or a shape."""
    if not isinstance(value, Static) or value.constant is None:
        raise CannotStream("a shape, an axis or a position in it depends on the input's values")
    return value.constant.tolist()
