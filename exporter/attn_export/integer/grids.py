"""Put every tensor on a grid, with a `requantize` node wherever a reader needs another."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import IDS, KEEP_GRID, MOVES, PRODUCTS, Grid, IntegerGraph, Node
from attn_export.integer.sensitivity import Profile
from attn_export.integer.widths import FIXED_STEPS, Widths
from attn_runtime.arrays import Array

HEADROOM = 2.0  # of a 16-bit grid, over the largest value that was seen
MAX_GAIN = 64
# The kernels fix these.
_FIXED = {
    **dict.fromkeys([("softmax", 8), ("sigmoid", 8)], Grid(1 / 256, -128, 8)),
    ("tanh", 8): Grid(1 / 128, 0, 8),
    **dict.fromkeys([("softmax", 16), ("sigmoid", 16), ("tanh", 16)], Grid(1 / 32768, 0, 16)),
}
_WIDENING_SOFTMAX = Grid(1 / 65536, -32768, 16)  # from int8; only a QUANTIZE to int8 can read it


def _constant(values: Array, bits: int, grid: Grid | None = None) -> Node:
    grid = grid or Grid.covering(float(values.min()), float(values.max()), bits)
    return replace(ops.constant(values), grid=grid)


def _hidden(scores: Node, keep: Node) -> Node:
    """Taking off twice the grid's span sends a score to the grid's lowest value."""
    bits, drop = scores.grid.bits, 2 * float(np.ptp(scores.grid.span))
    if keep.kind == "constant":
        penalty = _constant((1 - keep.values) * drop, bits)
    else:
        full = _constant(np.full([1] * len(keep.shape), drop), bits)
        kept = Node("mul", (keep, full), keep.shape, grid=full.grid)
        penalty = Node("sub", (full, kept), keep.shape, grid=full.grid)
    return Node("sub", (scores, penalty), scores.shape, grid=scores.grid)


def _usable(node: Node, grid: Grid) -> Grid:
    """Kernels abort on a result with far finer steps than its sums have, as a dead layer's would."""
    steps = [one.grid.scale for one in node.inputs]
    if node.kind in PRODUCTS:
        steps = [steps[0] * float(np.abs(node.values).max()) / 127]
    elif node.kind in ("mul", "matmul"):
        steps = [math.prod(steps)]
    finest = 0 if node.kind == "rsqrt" else max(steps, default=0) / MAX_GAIN
    return grid._replace(scale=max(grid.scale, float(np.float32(finest))))


class _Placer:
    def __init__(self, graph: IntegerGraph, profiles: Mapping[Node, Profile], widths: Widths) -> None:
        self.readers, self.profiles, self.widths = graph.readers, profiles, widths
        self._copies: dict[tuple[Node, Grid], Node] = {}

    def _on(self, x: Node, grid: Grid) -> Node:
        copy = self._copies.setdefault((x, grid), replace(ops.unary("requantize", x), grid=grid))
        return x if x.grid == grid else copy

    def _best(self, node: Node, bits: int) -> Grid:
        reader, *others = self.readers[node]
        while reader and not others and reader.kind in MOVES:
            reader, *others = self.readers[reader]
        if reader and not others and reader.kind == "concat" and self.widths[reader] == bits:
            return self._best(reader, bits)  # which needs its inputs on its own grid
        if bits == 8 and not node.is_discrete:
            return self.profiles[node].narrow()[0]
        low, high = map(float, self.profiles[node].ends * (HEADROOM if bits == 16 else 1))
        return Grid.covering(low, high, bits)

    def _operand(self, source: Node, x: Node, reader: Node, bits: int) -> Node:
        if reader.kind == "concat":
            grid = self._best(reader, bits)
            return _constant(source.values, bits, grid) if source.kind == "constant" else self._on(x, grid)
        if source.kind == "constant":
            return _constant(source.values, bits, None if source.values.any() else self._best(reader, bits))
        if source.is_ids or reader.kind == "requantize" or x.grid.bits == bits:
            return x
        return self._on(x, self._best(source, 8) if bits == 8 else Grid(x.grid.scale / 128, 0, 16))

    def place(self, old: Node, new: Node) -> Node:
        bits = reads = self.widths[old]
        if old.kind == "softmax" and all(one is None or self.widths[one] == 8 for one in self.readers[old]):
            reads = min(bits, self.widths[old.inputs[0]])
        inputs = [self._operand(*pair, old, reads) for pair in zip(old.inputs, new.inputs, strict=True)]
        new = new.reading(*([_hidden(*inputs)] if old.kind == "softmax" and inputs[1:] else inputs))
        if old.is_ids:
            grid = IDS
        elif old.kind in (*KEEP_GRID, "concat"):
            grid = inputs[0].grid
        elif old.kind == "gather":
            grid = Grid.covering(float(old.values.min()), float(old.values.max()), 8)
        elif reads < bits:
            grid = _WIDENING_SOFTMAX
        else:
            grid = _FIXED.get((old.kind, bits)) or self._best(old, bits)
            grid = grid if old.kind in ("constant", *FIXED_STEPS) else _usable(new, grid)
        return replace(new, grid=grid)


def on_grids(
    graph: IntegerGraph, profiles: Mapping[Node, Profile], widths: Widths, fixed: Mapping[Node, Grid]
) -> tuple[IntegerGraph, dict[Node, Profile]]:
    """The graph with its weights still in float, and its nodes' profiles. Inputs may have `fixed` grids."""
    placer, moved = _Placer(graph, profiles, widths), {}

    def place(old: Node, new: Node) -> Node:
        made = replace(new, grid=fixed[old]) if old in fixed else placer.place(old, new)
        moved[made] = profiles[old]
        return made

    placed = graph.rewritten(place)
    outputs: dict[str, Node] = {}
    for name, node in placed.outputs.items():
        is_taken = node in outputs.values() or not node.inputs  # a tensor has one name
        outputs[name] = replace(ops.unary("reshape", node), grid=node.grid) if is_taken else node
    return IntegerGraph(placed.inputs, outputs), moved
