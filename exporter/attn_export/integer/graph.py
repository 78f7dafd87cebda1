"""The graph of an integer-only file. It starts in float, and ends with a grid for every tensor."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from attn_runtime.arrays import Array

PRODUCTS = ("linear", "conv", "depthwise")
MOVES = ("reshape", "transpose", "slice")
KEEP_GRID = (*MOVES, "pad", "max_pool", "avg_pool", "masked")  # the result is on the first input's grid


class Grid(NamedTuple):
    """real = (integer - zero) * scale"""

    scale: float
    zero: int
    bits: int

    @classmethod
    def covering(cls, low: float, high: float, bits: int) -> Grid:
        low, high = min(low, 0.0), max(high, 0.0)
        if bits == 16:  # its kernels take no zero point
            return cls(float(np.float32(max(high, -low, 1e-9) / 32767)), 0, 16)
        scale = float(np.float32(max(high - low, 1e-9) / 255))
        return cls(scale, int(np.clip(round(-128 - low / scale), -128, 127)), 8)

    @property
    def dtype(self) -> str:
        return f"int{self.bits}"

    @property
    def span(self) -> tuple[float, float]:
        half = 1 << self.bits - 1
        return (-half - self.zero) * self.scale, (half - 1 - self.zero) * self.scale

    def integers(self, values: Array) -> Array:
        return (np.rint(np.clip(values, *self.span) / self.scale) + self.zero).astype(self.dtype)

    def rounded(self, values: Array) -> Array:
        return np.rint(np.clip(values, *self.span) / np.float32(self.scale)) * np.float32(self.scale)


IDS = Grid(1.0, 0, 32)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation, and the one tensor that it makes. `evaluation.py` defines each kind."""

    kind: str
    inputs: tuple[Node, ...]
    shape: tuple[int, ...]
    option: Any = None  # by kind: a name, axes, a window, an epsilon
    values: Any = None  # a constant, a table, an affine's scale, or a product's kernel as [in, out]
    bias: Any = None
    ceiling: float | None = None  # of a ReLU that is part of the operation: 6 or infinity
    layer: str = ""
    grid: Any = None
    scales: Any = None  # of the kernel: one for each column, or one for all

    def __post_init__(self) -> None:
        for name in ("is_ids", "is_mask", "is_discrete"):  # now, while the inputs' are known: no recursion
            getattr(self, name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_ids(self) -> bool:
        return self.kind == "ids" or (self.kind in MOVES and self.inputs[0].is_ids)

    @cached_property
    def is_mask(self) -> bool:
        """Whether it holds only 0 and 1, whatever the inputs."""
        if self.kind in ("constant", "gather"):
            return bool(np.isin(self.values, (0, 1)).all())
        if self.kind == "affine" and self.inputs[0].is_mask:
            return bool(np.isin(np.broadcast_arrays(self.bias, self.bias + self.values), (0, 1)).all())
        return self.kind in KEEP_GRID and self.kind != "avg_pool" and self.inputs[0].is_mask

    @cached_property
    def is_discrete(self) -> bool:
        """Whether it is made of nothing but constants, ids and masks."""
        if self.kind in ("input", "gather"):
            return self.is_mask
        return all(one.is_discrete for one in self.inputs)

    def reading(self, *inputs: Node) -> Node:
        return self if inputs == self.inputs else replace(self, inputs=inputs)


@dataclass(frozen=True)
class IntegerGraph:
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]

    @cached_property
    def nodes(self) -> list[Node]:
        """Each just before its first use, so that few tensors are alive at once."""
        return in_order([*self.inputs.values(), *self.outputs.values()])

    @cached_property
    def readers(self) -> Mapping[Node, list[Node | None]]:
        """None stands for the model's caller."""
        found: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                found[source].append(node)
        for node in self.outputs.values():
            found[node].append(None)
        return found

    def rewritten(self, rule: Callable[[Node, Node], Node | None]) -> IntegerGraph:
        """`rule` gets each node twice: as it is here, and reading what became of its inputs."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            moved = node.reading(*(new[one] for one in node.inputs))
            new[node] = rule(node, moved) or moved
            claim(new[node], node.layer)
        inputs, outputs = (
            {name: new[one] for name, one in side.items()} for side in (self.inputs, self.outputs)
        )
        return IntegerGraph(inputs, outputs)


@dataclass(frozen=True)
class IntegerPlan:
    graph: IntegerGraph
    room: float | None  # it passes on inputs this many times as far from the data's mean; None if none can be
    bounds: dict[str, dict[str, Any]]  # of each input, for the runtime to hold to
    noisiest: str  # the layer or the input whose rounding costs most
    snr_db: float  # simulated, of what changes from sample to sample


def claim(result: Node, layer: str) -> None:
    """Give a layer the nodes behind `result` that have none yet."""
    fresh = [result] if layer else []
    for node in fresh:
        if not node.layer:
            object.__setattr__(node, "layer", layer)
            fresh += node.inputs


def in_order(results: Iterable[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    waiting = list(results)[::-1]
    while waiting:
        missing = next((one for one in waiting[-1].inputs if one not in done), None)
        if missing:
            waiting.append(missing)
        else:
            done[waiting.pop()] = None
    return list(done)
