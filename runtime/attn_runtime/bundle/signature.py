"""An entry point of a model file: its tensors, the lengths that it takes, and its state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import product
from typing import Any

from attn_runtime.bundle.hops import Hops
from attn_runtime.errors import AttnError

BATCH = "batch"
SEQ = "seq"  # the length axis of a model that has only one
MAIN = "main"  # the entry point that `run` calls

Lengths = tuple[int, ...]  # one for each of a signature's axes


class Role(str, Enum):
    """What a tensor means, so that nothing downstream has to guess it from a name."""

    VALUES = "values"
    TOKENS = "tokens"  # rows of a table
    MASK = "mask"  # 1 keeps
    SEGMENTS = "segments"  # which text of a pair each token is from
    PIXELS = "pixels"
    SPECTROGRAM = "spectrogram"
    ATTENTION = "attention"  # [batch, heads, queries, keys]
    PROBABILITIES = "probabilities"  # the last axis sums to 1
    SIGMOID = "sigmoid"  # each value is a probability of its own
    LOGITS = "logits"  # of the next token
    RANKING = "ranking"  # indices, best first along the last axis


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]  # sizes, BATCH, an axis's name, or None where the model picks
    limit: int | None = None  # integer values lie in [0, limit)
    default: int | None = None  # what fills the input if the caller leaves it out
    role: Role = Role.VALUES
    least: int = 0  # 1 where a stream cannot take padding

    @cached_property
    def length_axes(self) -> dict[int, str]:
        """Position in the shape -> the name of the length axis there."""
        return {at: size for at, size in enumerate(self.shape) if isinstance(size, str) and size != BATCH}

    def shape_text(self) -> str:
        return "[" + ", ".join("?" if size is None else str(size) for size in self.shape) + "]"


@dataclass(frozen=True)
class Axis:
    name: str
    lengths: tuple[int, ...]  # ascending, one static graph each
    pads: bool = False  # appending zeros along it leaves the real tokens' results as they are
    is_free: bool = False  # a graph can also be run at any shorter length, with no padding

    def fitting(self, length: int) -> int:
        """The shortest static length that gives exact results for inputs of this length."""
        for candidate in self.lengths:
            if candidate == length or (self.pads and candidate > length):
                return candidate
        if self.pads:
            raise AttnError(
                f"the input has length {length}; this model takes at most {self.lengths[-1]}. "
                "Shorten the input, or export with a larger --seq-len."
            )
        raise AttnError(
            f"the input has length {length}; this model takes {' or '.join(map(str, self.lengths))}. "
            "Export with that --seq-len, or with a padding mask to accept any shorter length."
        )


@dataclass(frozen=True)
class State:
    """An input that the runtime keeps between calls. It starts as zeros."""

    input: str
    update: str  # the output that holds its next value or, with `axis`, only the rows to append
    axis: str | None = None


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batch: int
    axes: tuple[Axis, ...] = ()
    name: str = MAIN
    state: tuple[State, ...] = ()
    only_streams: bool = False  # the file has no graph for it, so it is run through the step entry
    hops: Hops | None = None  # of a step

    @property
    def lengths(self) -> tuple[int, ...]:
        """The static lengths of the first axis; (0,) if there is none."""
        return self.axes[0].lengths if self.axes else (0,)

    @property
    def pads(self) -> bool:
        return any(axis.pads for axis in self.axes)

    @cached_property
    def is_free(self) -> bool:
        return any(axis.is_free for axis in self.axes)

    @cached_property
    def mask(self) -> str | None:
        return self.mask_of(self.axes[0].name) if self.axes else None

    def mask_of(self, axis: str) -> str | None:
        """The input that marks the real tokens along an axis."""
        masks = (spec for spec in self.inputs if spec.role is Role.MASK and spec.default is not None)
        return next((spec.name for spec in masks if spec.shape == (BATCH, axis)), None)

    def output(self, name: str | None) -> TensorSpec:
        return next(spec for spec in self.outputs if spec.name == name)

    @cached_property
    def graphs(self) -> tuple[Lengths, ...]:
        """The lengths of each static graph, the longest last."""
        return tuple(product(*(axis.lengths for axis in self.axes)))

    def graph_for(self, lengths: Lengths) -> Lengths:
        return tuple(axis.fitting(length) for axis, length in zip(self.axes, lengths))

    def graph_name(self, graph: Lengths) -> str:
        if self.name == MAIN and graph == self.graphs[-1]:
            return "serving_default"
        return "_".join(map(str, ("length" if self.name == MAIN else self.name, *graph)))

    def sizes(self, lengths: Lengths) -> dict[Any, int]:
        return {axis.name: length for axis, length in zip(self.axes, lengths)}

    def shape(self, spec: TensorSpec, rows: int, lengths: Lengths) -> tuple[int, ...]:
        sizes = {BATCH: rows, **self.sizes(lengths)}
        return tuple(size if isinstance(size, int) else sizes[size] for size in spec.shape)

    def lengths_of(self, inputs: Mapping[str, Any]) -> Lengths:
        found = {
            name: inputs[spec.name].shape[at]
            for spec in self.inputs
            if spec.name in inputs
            for at, name in spec.length_axes.items()
        }
        return tuple(found[axis.name] for axis in self.axes)
