"""How a stream's step advances, where that is not one position of each output for each reading."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """A sequence has its first position after `first` readings, and another after every `stride` more."""

    stride: int = 1
    first: int = 1

    def count(self, readings: int) -> int:
        """How many positions so many readings complete."""
        return max((readings - self.first) // self.stride + 1, 0)


@dataclass(frozen=True)
class Hops:
    """A hop is the readings that move every layer on by whole positions. A step takes whole hops."""

    size: int
    offset: int  # the first hop has this many fewer readings, so that each hop ends on a complete position
    count: int  # in the model's whole length
    sequences: dict[str, Pace]  # the outputs with a time axis
    answers: dict[str, Pace]  # those without one, which each hop replaces
    checks_midway: bool = False  # the original takes shorter sequences too, and so can judge earlier answers

    def delay(self, pace: Pace) -> int:
        """How many rows the steps give of a sequence before its first position."""
        return (self.offset + pace.first - 1) // pace.stride

    def within(self, readings: int) -> int:
        """How many hops so many readings complete."""
        return (readings + self.offset) // self.size

    def midway(self, readings: int) -> int:
        """After how many of these readings the answers are checked besides the end; 0 if there is none."""
        first = max(pace.first for pace in self.answers.values())
        middle = max(self.within(readings // 2) * self.size - self.offset, first)
        return middle if middle <= readings else 0
