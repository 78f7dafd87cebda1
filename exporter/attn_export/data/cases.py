"""Parity cases: samples grouped by graph, with the original's answers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from attn_export.data.samples import batches_of, length_of
from attn_export.original import Original
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.manifest import Signature
from attn_runtime.parity import Case, thin

MIN_ROWS = 2  # with fewer, an output that ignores its input could pass
JUDGED_VALUES = 4 << 20  # of each output; more would add memory and no certainty
STORED_ROWS, STORED_INPUT_BYTES, STORED_VALUES = 8, 512 << 10, 64 << 10


def cases_of(samples: Sequence[Arrays], original: Original, every_graph: bool = True) -> list[Case]:
    """One case for each length. A graph with too few samples of its own borrows others'."""
    signature, cases = original.signature, []
    for length in signature.lengths:
        own = [sample for sample in samples if length_of(signature, sample) == length]
        if every_graph:
            others = (sample for sample in samples if length_of(signature, sample) != length)
            nearest = sorted(others, key=lambda sample: abs(length_of(signature, sample) - length))
            own += [_resized(signature, sample, length) for sample in nearest[: max(MIN_ROWS - len(own), 0)]]
        if own:
            answers = [
                _thinned(original.expected(batch), JUDGED_VALUES // len(own))
                for batch in batches_of(own, original)
            ]
            cases.append(Case(inputs.concatenate(own), inputs.concatenate(answers)))
    return cases


def stored_cases(cases: Sequence[Case], original: Original) -> list[Case]:
    """The part of the cases that is small enough to travel in the bundle."""
    stored = []
    for case in cases:
        row_bytes = sum(array[0].nbytes for array in case.inputs.values())
        count = inputs.row_count(case.inputs)
        rows = min(count, int(np.clip(STORED_INPUT_BYTES // row_bytes // len(cases), MIN_ROWS, STORED_ROWS)))
        samples = [inputs.take_rows(case.inputs, [row]) for row in range(rows)]
        answers = [
            _thinned(original.expected(batch), STORED_VALUES // rows)
            for batch in batches_of(samples, original)
        ]
        stored.append(Case(inputs.concatenate(samples), inputs.concatenate(answers)))
    return stored


def _thinned(outputs: Arrays, values: int) -> Arrays:
    return {name: thin(array, max(values // array.shape[-1], 8)) for name, array in outputs.items()}


def _resized(signature: Signature, sample: Arrays, length: int) -> Arrays:
    """Repeat or cut a sample's tokens."""
    resized = dict(sample)
    for spec in signature.inputs:
        for axis in spec.seq_axes:
            resized[spec.name] = resized[spec.name].take(np.arange(length), axis, mode="wrap")
    return resized
