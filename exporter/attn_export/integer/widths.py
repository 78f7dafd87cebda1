"""Give each node 8 or 16 bits, by the error that 8 would cause and the time that 16 would take.

An operator reads and writes one width, so a change of width is an operator too. That ties neighbours'
choices together, and makes the best choice at a given price a minimum cut.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from attn_export.integer.costs import conversion_cycles, cycles
from attn_export.integer.graph import KEEP_GRID, IntegerGraph, Node
from attn_export.integer.sensitivity import Profile

Widths = Mapping[Node, int]
FIXED_STEPS = {"softmax": 1 / 256, "sigmoid": 1 / 256, "tanh": 1 / 128}  # of their int8 results
_UNCUT = 1 << 29


def converts(source: Node, reader: Node, widths: Widths) -> bool:
    """Whether the reader needs a copy in its own width. A softmax can widen as it goes."""
    if source.kind == "constant" or source.is_ids or reader.kind == "requantize":
        return False
    if reader.kind == "softmax" and source is reader.inputs[0]:
        return widths[source] > widths[reader]
    return widths[source] != widths[reader]


class Errors:
    """What int8 costs at each node, and at each reader that gets an int8 copy of a wider node."""

    def __init__(self, graph: IntegerGraph, profiles: Mapping[Node, Profile]) -> None:
        self.own: dict[Node, float] = {}
        self.copies: dict[tuple[Node, Node], float] = {}
        for node in graph.nodes:
            profile = profiles[node]
            error = 0.0 if node.is_discrete else profile.narrow()[1]
            own = profile.gain * FIXED_STEPS[node.kind] ** 2 / 12 if node.kind in FIXED_STEPS else error
            self.own[node] = 0.0 if node.kind in KEEP_GRID else own
            for reader in filter(None, graph.readers[node]):
                is_own = reader.kind == "requantize" or not profile.gain
                self.copies[node, reader] = 0 if is_own else error * profile.gains[reader] / profile.gain
            for constant in (one for one in node.inputs if one.kind == "constant" and one.size > 1):
                self.own[node] += _constant_error(node, constant, profile)

    def by_node(self, widths: Widths) -> dict[Node, float]:
        errors = {node: error * (widths[node] == 8) for node, error in self.own.items()}
        for (source, reader), error in self.copies.items():
            errors[source] += error * (widths[source] > widths[reader])
        return errors


def _constant_error(node: Node, constant: Node, profile: Profile) -> float:
    """Roughly: rounded factors are as bad as a rounded result, times their spread."""
    if constant.is_mask:
        return 0.0
    step = (max(constant.values.max(), 0) - min(constant.values.min(), 0)) / 255
    if node.kind == "mul":
        step *= np.ptp(profile.ends) / 8 / max(np.quantile(np.abs(constant.values), 0.1), step)
    return float(profile.gain * step**2 / 12)


def total_cycles(graph: IntegerGraph, widths: Widths) -> float:
    return sum(
        cycles(node, widths[node])
        + conversion_cycles(node) * any(one and converts(node, one, widths) for one in graph.readers[node])
        for node in graph.nodes
    )


def cheapest(graph: IntegerGraph, errors: Errors, price: float, narrow: Collection[Node]) -> Widths:
    """The widths with the least cycles + `price` * error. Those in `narrow` must be 8."""
    number = {node: 2 + 3 * index for index, node in enumerate(graph.nodes)}
    # An edge is cut if its start is 16 bits wide and its end 8. Point 0 is 16, and point 1 is 8.
    edges: list[tuple[int, int, float]] = []
    for node, at in number.items():
        extra = math.inf if node in narrow else cycles(node, 16) - cycles(node, 8)
        edges += [(0, at, price * errors.own[node]), (at, 1, extra)]
        # A copy is made once for all its readers, so they reach it through a node of its own.
        edges += [(at, at + 1, conversion_cycles(node)), (at + 2, at, conversion_cycles(node))]
        for reader in filter(None, graph.readers[node]):
            other = number[reader]
            if converts(node, reader, {node: 16, reader: 8}):
                edges += [(at + 1, other, math.inf), (at, other, price * errors.copies[node, reader])]
            if converts(node, reader, {node: 8, reader: 16}):
                edges += [(other, at + 2, math.inf)]
    starts, ends, costs = np.array(edges).T
    unit = total_cycles(graph, dict.fromkeys(number, 16)) / (_UNCUT >> 8)
    capacities = np.where(np.isinf(costs), _UNCUT, np.minimum(np.ceil(costs / unit), _UNCUT >> 6)).astype(
        np.int32
    )
    size = 2 + 3 * len(number)
    network = sparse.csr_array((capacities, (starts.astype(np.int32), ends.astype(np.int32))), (size, size))
    spare = network - csgraph.maximum_flow(network, 0, 1).flow
    wide = set(csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False))
    return {node: 16 if at in wide else 8 for node, at in number.items()}
