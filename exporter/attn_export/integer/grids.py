"""Put every tensor on a grid, with a `requantize` node wherever a reader needs another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from attn_export.integer import operations as ops
from attn_export.integer.graph import IDS, KEEP_GRID, MOVES, Grid, IntegerGraph, Node
from attn_export.integer.sensitivity import Profile
from attn_export.integer.widths import Widths

HEADROOM = 2.0  # of a 16-bit grid, over the largest value that was seen
# The kernels fix these.
_FIXED = {
    **dict.fromkeys([("softmax", 8), ("sigmoid", 8)], Grid(1 / 256, -128, 8)),
    ("tanh", 8): Grid(1 / 128, 0, 8),
    **dict.fromkeys([("softmax", 16), ("sigmoid", 16), ("tanh", 16)], Grid(1 / 32768, 0, 16)),
}
_WIDENING_SOFTMAX = Grid(1 / 65536, -32768, 16)


def _constant(values: np.ndarray, bits: int, grid: Grid | None = None) -> Node:
    grid = grid or Grid.covering(float(values.min()), float(values.max()), bits)
    return replace(ops.constant(values), grid=grid)


def _hidden(scores: Node, keep: Node) -> Node:
    """Adding twice the grid's span sends a score to the grid's lowest value."""
    bits, drop = scores.grid.bits, 2 * np.ptp(scores.grid.span)
    if keep.kind == "constant":
        penalty = _constant((keep.values - 1) * drop, bits)
    else:
        raised = replace(ops.binary("mul", keep, _constant(drop, bits)), grid=Grid.covering(0, drop, bits))
        penalty = replace(
            ops.binary("add", raised, _constant(-drop, bits)), grid=Grid.covering(-drop, 0, bits)
        )
    return replace(
        scores, kind="add", inputs=(scores, penalty), option=None, values=None, bias=None, ceiling=None
    )


def on_grids(
    graph: IntegerGraph, profiles: Mapping[Node, Profile], widths: Widths, fixed: Mapping[Node, Grid]
) -> tuple[IntegerGraph, dict[Node, Profile]]:
    """The graph with its weights still in float, and its nodes' profiles."""
    copies: dict[tuple[Node, Grid], Node] = {}
    moved: dict[Node, Profile] = {}

    def requantized(x: Node, grid: Grid) -> Node:
        return (
            x
            if x.grid == grid
            else copies.setdefault((x, grid), replace(ops.unary("requantize", x), grid=grid))
        )

    def free_grid(node: Node, bits: int) -> Grid:
        reader, *others = graph.readers[node]
        if reader and not others and reader.kind in ("concat", *MOVES) and widths[reader] == bits:
            joined = reader
            while joined.kind in MOVES and len(graph.readers[joined]) == 1 and graph.readers[joined][0]:
                (joined,) = filter(None, graph.readers[joined])
            if joined.kind == "concat" and widths[joined] == bits:  # its inputs must be on its own grid
                return free_grid(joined, bits)
        if bits == 8 and not node.is_discrete:
            return profiles[node].narrow()[0]
        return Grid.covering(*map(float, profiles[node].ends * (HEADROOM if bits == 16 else 1)), bits)

    def operand(source: Node, x: Node, reader: Node, bits: int) -> Node:
        if source.kind == "constant":
            return _constant(
                source.values, bits, free_grid(reader, bits) if reader.kind == "concat" else None
            )
        if reader.kind == "concat":
            return requantized(x, free_grid(reader, bits))
        if (
            source.is_ids
            or reader.kind == "requantize"
            or (x.grid.bits == bits and x.grid != _WIDENING_SOFTMAX)
        ):
            return x
        if x.grid.bits == 8:
            return requantized(x, Grid(x.grid.scale / 128, 0, 16))
        return requantized(x, free_grid(source, 8) if bits == 8 else _FIXED["softmax", 16])

    def place(old: Node, new: Node) -> Node:
        bits = widths[old]
        reads = min(bits, widths[old.inputs[0]]) if old.kind == "softmax" else bits
        inputs = [operand(*pair, old, reads) for pair in zip(old.inputs, new.inputs, strict=True)]
        if old.kind == "softmax" and inputs[1:]:
            inputs = [_hidden(*inputs)]
        if old.is_ids:
            grid = IDS
        elif old in fixed:
            grid = fixed[old]
        elif old.kind in KEEP_GRID:
            grid = inputs[0].grid
        elif old.kind == "gather":
            grid = Grid.covering(float(old.values.min()), float(old.values.max()), 8)
        else:
            grid = _WIDENING_SOFTMAX if reads < bits else _FIXED.get((old.kind, bits)) or free_grid(old, bits)
        made = replace(new, inputs=tuple(inputs), grid=grid)
        moved[made] = profiles[old]
        return made

    placed = graph.rewritten(place)
    outputs: dict[str, Node] = {}
    for name, node in placed.outputs.items():
        node = requantized(node, _FIXED["softmax", 16]) if node.grid == _WIDENING_SOFTMAX else node
        is_taken = node in outputs.values() or not node.inputs  # a tensor has one name
        outputs[name] = replace(ops.unary("reshape", node), grid=node.grid) if is_taken else node
    return IntegerGraph(placed.inputs, outputs), moved
