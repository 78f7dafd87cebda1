"""Plan an integer-only file: try its forms and widths, and keep those that are worth their cost."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attn_export.integer import sensitivity
from attn_export.integer.balancing import balanced
from attn_export.integer.bounds import Reach, bounds_of, reach_of
from attn_export.integer.centring import centred_on_data, norm_floors
from attn_export.integer.costs import BYTES_A_SCALE, arena_bytes
from attn_export.integer.domain import Domain, forbid_refused_clipping
from attn_export.integer.graph import IntegerGraph, IntegerPlan, Node
from attn_export.integer.grids import on_grids
from attn_export.integer.judge import FITTED_VALUES, MIN_SAMPLES, PROFILED_VALUES, Judge
from attn_export.integer.lowering import Style, lowered
from attn_export.integer.pruning import pruned
from attn_export.integer.residual import centred
from attn_export.integer.samples import Samples
from attn_export.integer.sensitivity import Profile
from attn_export.integer.simplify import simplified
from attn_export.integer.weights import weight_error, with_rounded_weights
from attn_export.integer.widths import Errors, Widths, cheapest, total_cycles
from attn_export.model.original import Original
from attn_export.progress import Progress
from attn_runtime import inputs
from attn_runtime.verify.measures import decibels

# How much clipping counts on inputs unlike the data. A layer's int8 input has no steps to spare for them.
UNLIKE_SHARE, LAYER_UNLIKE_SHARE = 0.1, 0.002
REACH_SAMPLES = 64
# Prices of error to try, as the share of all cycles that the least error there can be would cost.
_PRICES = np.geomspace(1 / 300, 3, 9)


class Goal(NamedTuple):
    """A form is used if it lowers error * cycles ** time * arena ** memory."""

    time: float
    memory: float
    bits: int | None = None  # one width for all
    suits_npu: bool = True  # its matrix products of two tensors must then be int8


class _Trial(NamedTuple):
    score: float
    style: Style
    graph: IntegerGraph
    noisiest: str
    snr_db: float


class Planner:
    def __init__(self, original: Original, graph: IntegerGraph, samples: Samples, progress: Progress) -> None:
        self.original, self.progress, self.domain = original, progress, Domain.of(original, samples)
        graph = simplified(centred(simplified(pruned(simplified(graph)))))
        self.judge = judge = Judge(original, graph, samples.kept)
        graph = centred_on_data(graph, judge.first(PROFILED_VALUES // 2))
        self.graph = balanced(graph, judge.batches(judge.typical), judge.objective, original.is_one_layer)
        self._floors = norm_floors(self.graph, judge.first(PROFILED_VALUES // 2))
        self._profiled: dict[Style, tuple[IntegerGraph, Mapping[Node, Profile]]] = {}

    def _profile(self, style: Style) -> tuple[IntegerGraph, Mapping[Node, Profile]]:
        graph, typical = lowered(self.graph, style, self._floors), self.judge.typical
        unlike = self.domain.unlike(
            self.judge.rows(typical, max(inputs.row_count(typical) // 4, MIN_SAMPLES))
        )
        extremes = self.domain.samples.extremes
        sets = [typical, unlike, *([extremes, self.domain.unlike(extremes)] if extremes else [])]
        profiles = sensitivity.ranges(
            graph,
            (one for arrays in sets for one in self.judge.batches(arrays)),
            self.judge.batches(typical)[0],
        )

        rare = LAYER_UNLIKE_SHARE if self.original.is_one_layer else UNLIKE_SHARE
        for arrays, weight in zip(sets, (1, rare, rare), strict=False):
            share = weight * self.original.signature.batch / inputs.row_count(arrays)
            for feed in self.judge.batches(arrays):
                sensitivity.observe(graph, profiles, feed, self.judge.objective, share, arrays is typical)
        for name, node in graph.inputs.items():
            if node.kind == "input" and self.original.is_one_layer:
                forbid_refused_clipping(profiles[node], self.domain.samples.kept[name])
            elif node.kind == "input":
                profiles[node].ends[:] = self.domain.grid(name, 8).span
                profiles[node].clipping[:, 1:] = np.inf
        return graph, profiles

    def _widths(self, graph: IntegerGraph, errors: Errors, floor: float, goal: Goal) -> Widths:
        narrow = {node for node in graph.nodes if node.kind == "gather"}  # TFLite Micro has it only in int8
        if goal.bits:
            # A layer's weights pass through 16 bits on their way to a finer int8 grid.
            wide = {node for node in graph.nodes if node.kind == "softmax" and self.original.is_one_layer}
            return {node: 8 if node in narrow else 16 if node in wide else goal.bits for node in graph.nodes}
        narrow |= {
            node
            for node in graph.nodes
            if node.kind == "requantize" or (node.kind == "matmul" and goal.suits_npu)
        }
        narrow |= {*graph.inputs.values(), *graph.outputs.values()} if self.original.is_one_layer else set()

        def error(widths: Widths) -> float:
            return floor + sum(errors.by_node(widths).values())

        widest = {node: 8 if node in narrow else 16 for node in graph.nodes}
        unit = total_cycles(graph, widest) / error(widest) / max(goal.time, 0.1)
        options = [cheapest(graph, errors, unit * price, narrow) for price in _PRICES]
        return min(options, key=lambda widths: _score(goal, error(widths), graph, widths))

    def _trial(self, style: Style, goal: Goal) -> _Trial:
        if style not in self._profiled:
            self._profiled[style] = self._profile(style)
        graph, profiles = self._profiled[style]
        errors, linears = Errors(graph, profiles), [node for node in graph.nodes if node.kind == "linear"]
        floor = sum(weight_error(node, profiles[node], False) for node in graph.nodes) + 1e-9
        widths = self._widths(graph, errors, floor, goal)
        by_node, arena = errors.by_node(widths), arena_bytes(graph, widths)
        for node in linears:  # TFLite Micro keeps a multiplier in memory for each scale
            loss = weight_error(node, profiles[node], True) - weight_error(node, profiles[node], False)
            saved = BYTES_A_SCALE * node.shape[-1] / arena
            profiles[node].shares_scale = loss / (floor + sum(by_node.values())) < goal.memory * saved
        grids = {
            node: self.domain.grid(name, widths[node])
            for name, node in graph.inputs.items()
            if node.kind == "input" and (widths[node] == 16 or not self.original.is_one_layer)
        }
        placed, moved = on_grids(graph, profiles, widths, grids)
        done = with_rounded_weights(placed, moved, self.judge.first(FITTED_VALUES))
        error = self.judge.error(done)
        by_layer: dict[str, float] = defaultdict(float)
        for node, own in by_node.items():
            by_layer[node.layer] += own
        noisiest = max(by_layer, key=by_layer.__getitem__)
        return _Trial(_score(goal, error + 1e-12, graph, widths), style, done, noisiest, decibels(1, error))

    def _styles(self, goal: Goal) -> Iterator[str]:
        kinds = {node.kind for node in self.graph.nodes}
        if self._floors and goal.bits != 8:
            yield "two_step_norms"
        if "attention" in kinds and not goal.bits:
            yield "spelled_softmax"
        if "attention" in kinds and not self.original.is_one_layer:
            yield "head_by_head"
        if "gelu" in kinds and goal.bits != 8:
            yield "cubic_gelu"
        if (
            "attention" in kinds
            and goal.bits != 16
            and goal.suits_npu
            and (self.original.is_one_layer or not goal.bits)
        ):
            yield "two_part_weights"

    def _with_best_input(self, best: _Trial, goal: Goal) -> _Trial:
        """Most of a layer's error is its input's. The weights make up for clipping, so try ranges."""
        graph, profiles = self._profiled[best.style]
        for profile in (profiles[node] for node in graph.inputs.values() if node.kind == "input"):
            estimated, tried = profile.clipping, {profile.narrow()[0]}
            for factor in (0.5, 0.25, 2):
                profile.clipping = factor * estimated
                if (grid := profile.narrow()[0]) not in tried:
                    tried.add(grid)
                    best = min(best, self._trial(best.style, goal), key=lambda one: one.score)
            profile.clipping = estimated
        return best

    def plan(self, goal: Goal, min_snr: float) -> IntegerPlan:
        is_layer, domain = self.original.is_one_layer, self.domain
        best = self._trial(Style(head_by_head=is_layer), goal)
        for name in self.progress.over(list(self._styles(goal)), "Trying other forms"):
            other = self._trial(replace(best.style, **{name: True}), goal)
            best = min(best, other, key=lambda one: one.score)
        best = self._with_best_input(best, goal) if is_layer and goal.bits != 16 else best
        reach = Reach(1, 1, 0)
        if domain.open:
            typical = self.judge.rows(self.judge.first(PROFILED_VALUES // 3), REACH_SAMPLES)
            least = min(min_snr, self.judge.snr(best.graph, typical) - 3)
            reach = reach_of(domain, typical, lambda feed: self.judge.snr(best.graph, feed) - least)
        graph, profiles = self._profiled[best.style]
        bounds = {
            name: bounds_of(
                domain,
                name,
                reach,
                None if is_layer else node.grid,
                profiles[graph.inputs[name]].column_gains,
            )
            for name, node in best.graph.inputs.items()
            if node.kind == "input"
        }
        return IntegerPlan(
            best.graph, reach.room if domain.open else None, bounds, best.noisiest, best.snr_db
        )


def _score(goal: Goal, error: float, graph: IntegerGraph, widths: Widths) -> float:
    costs = goal.time * math.log(total_cycles(graph, widths)) + goal.memory * math.log(
        arena_bytes(graph, widths)
    )
    return math.log(error) + costs
