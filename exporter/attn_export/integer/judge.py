"""Samples in amounts that a graph's size allows, and how far a graph's outputs are from the exact ones."""

import numpy as np
import tensorflow as tf

from attn_export.integer.evaluation import results
from attn_export.integer.graph import IntegerGraph
from attn_export.integer.weights import simulate
from attn_export.model.original import Original, Tensor, Tensors
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Role
from attn_runtime.verify.measures import decibels, energy

# Values of all tensors together: in one batch, to find the sensitivities on, and to fit the weights on.
BATCH_VALUES, PROFILED_VALUES, FITTED_VALUES = 16 << 20, 64 << 20, 96 << 20
MIN_SAMPLES, MIN_PROBABILITY = 8, 1e-3


class Judge:
    def __init__(self, original: Original, exact: IntegerGraph, samples: Arrays) -> None:
        self._original, self._exact, self._samples = original, exact, samples
        self._batch, self._random = original.signature.batch, np.random.default_rng(0)
        self._values = sum(node.size for node in exact.nodes)
        for node in exact.nodes:
            self._values += (
                4 * node.option * node.shape[1] * node.inputs[1].shape[1] if node.kind == "attention" else 0
            )
        self.typical = self.first(PROFILED_VALUES)
        self._answers = self._judged(results(exact, self.typical))
        # Of one call's outputs, the energy of what changes from sample to sample.
        self._variations = {name: _variation(one) / len(one) or 1.0 for name, one in self._answers.items()}

    def rows(self, arrays: Arrays, count: int, start: int = 0) -> Arrays:
        """Whole batches of the graph; the first rows fill the last one."""
        rows = inputs.row_count(arrays)
        count = -(-min(count, rows - start) // self._batch) * self._batch
        return inputs.take_rows(arrays, np.arange(start, start + count) % rows)

    def first(self, values: int) -> Arrays:
        return self.rows(self._samples, max(values * self._batch // self._values, MIN_SAMPLES))

    def batches(self, arrays: Arrays) -> list[Arrays]:
        step = max(BATCH_VALUES // self._values, 1) * self._batch
        return [self.rows(arrays, step, start) for start in range(0, inputs.row_count(arrays), step)]

    def _judged(self, outputs: Tensors) -> Tensors:
        """As the gate reads them: probabilities as logarithms."""
        judged = dict(outputs)
        for spec in self._original.signature.outputs:
            if spec.role in (Role.PROBABILITIES, Role.SIGMOID):
                one = outputs[spec.name]
                one = tf.concat([one, 1 - one], -1) if spec.role is Role.SIGMOID else one
                judged[spec.name] = tf.math.log(tf.maximum(one, MIN_PROBABILITY))
        return judged

    def objective(self, outputs: Tensors) -> Tensor:
        """Their sum along a random direction."""
        signs = np.array([-1, 1], np.float32)
        return sum(
            tf.reduce_sum(one * self._random.choice(signs, one.shape)) / self._variations[name] ** 0.5
            for name, one in self._judged(outputs).items()
        )

    def error(self, graph: IntegerGraph) -> float:
        """Of a finished graph on the typical samples, as a share of each output's variation."""
        found = self._judged(results(graph, self.typical, simulate))
        return sum(
            energy(found[name] - one) / len(one) / self._variations[name]
            for name, one in self._answers.items()
        )

    def snr(self, graph: IntegerGraph, feed: Arrays) -> float:
        """Of its worst output on other samples. Only a layer's output is in proportion to those."""
        exact, found = self._judged(results(self._exact, feed)), self._judged(results(graph, feed, simulate))
        is_layer = self._original.is_one_layer
        return min(
            decibels(
                _variation(one) if is_layer else self._variations[name] * len(one), energy(found[name] - one)
            )
            for name, one in exact.items()
        )


def _variation(answers: Tensor) -> float:
    return energy(answers - np.mean(answers, 0))
