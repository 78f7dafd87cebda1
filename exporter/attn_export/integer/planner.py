"""Plan an integer-only file: try its forms and widths, and keep those that are worth their cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from attn_export.integer import sensitivity
from attn_export.integer.balancing import balanced
from attn_export.integer.bounds import Reach, bounds_of, reach_of
from attn_export.integer.centring import centred_on_data, norm_floors
from attn_export.integer.costs import BYTES_A_SCALE, arena_bytes
from attn_export.integer.domain import Domain, forbid_refused_clipping
from attn_export.integer.evaluation import results
from attn_export.integer.graph import IntegerGraph, IntegerPlan, Node
from attn_export.integer.grids import on_grids
from attn_export.integer.lowering import Style, lowered
from attn_export.integer.pruning import pruned
from attn_export.integer.residual import centred
from attn_export.integer.samples import Samples
from attn_export.integer.sensitivity import Profile
from attn_export.integer.simplify import simplified
from attn_export.integer.weights import simulate, weight_error, with_rounded_weights
from attn_export.integer.widths import Errors, Widths, cheapest, total_cycles
from attn_export.model.original import Original, Tensor, Tensors
from attn_export.progress import Progress
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Role
from attn_runtime.verify.measures import decibels, energy

# Values of all tensors together: in one batch, to find the sensitivities on, and to fit the weights on.
BATCH_VALUES, PROFILED_VALUES, FITTED_VALUES = 16 << 20, 64 << 20, 128 << 20
MIN_SAMPLES = 8
# How much clipping counts on inputs unlike the data. A layer's int8 input has no steps to spare for them.
UNLIKE_SHARE, LAYER_UNLIKE_SHARE = 0.1, 0.002
REACH_SAMPLES = 64
_PRICES = np.geomspace(
    1 / 300, 3, 9
)  # of the error, as a share of the cycles for the least error there can be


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
        self._batch, self._values = original.signature.batch, sum(node.size for node in graph.nodes)
        self._values += sum(
            4 * node.option * node.shape[1] * node.inputs[1].shape[1]
            for node in graph.nodes
            if node.kind == "attention"
        )
        self._random = np.random.default_rng(0)
        graph = simplified(centred(simplified(pruned(simplified(graph)))))
        self.graph = centred_on_data(graph, self._first(FITTED_VALUES // 4))
        self.graph = balanced(
            self.graph, self._batches(self._reference[0]), self._objective, original.is_one_layer
        )
        self._floors = norm_floors(self.graph, self._first(FITTED_VALUES // 4))
        self._profiled: dict[Style, tuple[IntegerGraph, Mapping[Node, Profile]]] = {}

    def _rows(self, arrays: Arrays, start: int, count: int) -> Arrays:
        """Whole batches of the graph; the first rows fill the last one."""
        rows = inputs.row_count(arrays)
        count = -(-min(count, rows - start) // self._batch) * self._batch
        return inputs.take_rows(arrays, np.arange(start, start + count) % rows)

    def _first(self, values: int) -> Arrays:
        return self._rows(self.domain.samples.kept, 0, max(values * self._batch // self._values, MIN_SAMPLES))

    def _batches(self, arrays: Arrays) -> list[Arrays]:
        step = max(BATCH_VALUES // self._values, 1) * self._batch
        return [self._rows(arrays, start, step) for start in range(0, inputs.row_count(arrays), step)]

    def _judged(self, outputs: Tensors) -> Tensors:
        """As the gate reads them: probabilities as logarithms."""
        roles = {spec.name: spec.role for spec in self.original.signature.outputs}
        judged = dict(outputs)
        for name, one in outputs.items():
            if roles[name] in (Role.PROBABILITIES, Role.SIGMOID):
                one = tf.concat([one, 1 - one], -1) if roles[name] is Role.SIGMOID else one
                judged[name] = tf.math.log(tf.maximum(one, 1e-3))
        return judged

    @cached_property
    def _reference(self) -> tuple[Arrays, Tensors, dict[str, float]]:
        """Samples to compare forms on, their answers, and the energy of one answer's variation."""
        feed = self._first(PROFILED_VALUES)
        exact = self._judged(results(self.graph, feed))
        return (
            feed,
            exact,
            {name: energy(one - np.mean(one, 0)) / len(one) or 1.0 for name, one in exact.items()},
        )

    def _objective(self, outputs: Tensors) -> Tensor:
        variations, signs = self._reference[2], partial(self._random.choice, np.array([-1, 1], np.float32))
        judged = self._judged(outputs).items()
        return sum(tf.reduce_sum(one * signs(one.shape)) / variations[name] ** 0.5 for name, one in judged)

    def _profile(self, style: Style) -> tuple[IntegerGraph, Mapping[Node, Profile]]:
        graph, typical = lowered(self.graph, style, self._floors), self._reference[0]
        unlike = self.domain.unlike(self._rows(typical, 0, max(inputs.row_count(typical) // 4, MIN_SAMPLES)))
        extremes = self.domain.samples.extremes
        sets = [typical, unlike, *([extremes, self.domain.unlike(extremes)] if extremes else [])]
        profiles = sensitivity.ranges(
            graph, (one for arrays in sets for one in self._batches(arrays)), self._batches(typical)[0]
        )

        rare = LAYER_UNLIKE_SHARE if self.original.is_one_layer else UNLIKE_SHARE
        for arrays, weight in zip(sets, (1, rare, rare), strict=False):
            share = weight * self._batch / inputs.row_count(arrays)
            for feed in self._batches(arrays):
                sensitivity.observe(graph, profiles, feed, self._objective, share, arrays is typical)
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
        done = with_rounded_weights(placed, moved, self._first(FITTED_VALUES))
        feed, exact, variations = self._reference
        found = self._judged(results(done, feed, simulate))
        error = sum(energy(found[name] - exact[name]) / len(exact[name]) / variations[name] for name in exact)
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

    def _snr(self, graph: IntegerGraph, feed: Arrays) -> float:
        """In a finished graph's worst output, against what changes from sample to sample."""
        exact, found = self._judged(results(self.graph, feed)), self._judged(results(graph, feed, simulate))
        snrs = []
        for name, one in exact.items():
            usual = self._reference[2][name] * len(one)
            signal = energy(one - np.mean(one, 0)) if self.original.is_one_layer else usual
            snrs.append(decibels(signal, energy(found[name] - one)))
        return min(snrs)

    def _with_best_input(self, best: _Trial, goal: Goal) -> _Trial:
        """Most of a layer's error is its input's. The weights make up for some clipping, so ranges are tried."""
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
            typical = self._rows(self._first(PROFILED_VALUES // 3), 0, REACH_SAMPLES)
            least = min(min_snr, self._snr(best.graph, typical) - 3)
            reach = reach_of(domain, typical, lambda feed: self._snr(best.graph, feed) - least)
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
