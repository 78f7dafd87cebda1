"""The samples that travel in a bundle. They are made up, unless the user asks to keep real ones."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from attn_export.bundle.draft import Draft
from attn_export.data.cases import MANY_GRAPHS, MIN_ROWS, cases_of, decoder_prefixes, for_every_graph
from attn_export.data.profile import power_of_two_below, profile_of
from attn_export.data.split import MADE_UP
from attn_export.data.synthetic import synthetic_samples
from attn_export.integer.bounds import within
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Lengths, Role, Signature
from attn_runtime.interpreters.ranges import row_peaks
from attn_runtime.verify.parity import Case

ROWS, DISCRETE_ROWS = 8, 32  # for each graph; integer outputs show less, so they get more
INPUT_BYTES, OUTPUT_VALUES = 512 << 10, 64 << 10
AMPLITUDES = (1.0, 0.5, 0.125)
LOUDER, QUIETER = 4, 16  # how far beyond the data's levels fp16 arithmetic is proved

Levels = Mapping[str, tuple[float, float]]


def levels_of(draft: Draft) -> dict[str, tuple[float, float]]:
    samples, levels = draft.split.typical or draft.split.held_out, {}
    for spec in draft.original.signature.inputs:
        peaks = np.concatenate([row_peaks(sample[spec.name].astype(float)) for sample in samples])
        if spec.dtype == "float32" and spec.role not in (Role.MASK, Role.TOKENS) and peaks.any():
            low, high = map(float, power_of_two_below(np.array([peaks[peaks > 0].min(), peaks.max()])))
            levels[spec.name] = (low / QUIETER, 2 * high * LOUDER)
    return levels


def _rows(signature: Signature, sample: Arrays) -> int:
    graphs = len(signature.graphs)
    most = DISCRETE_ROWS if all(np.dtype(spec.dtype).kind != "f" for spec in signature.outputs) else ROWS
    fitting = INPUT_BYTES // sum(array.nbytes for array in sample.values()) // graphs
    return int(np.clip(fitting, MIN_ROWS, max(most * min(MANY_GRAPHS // 2, graphs) // graphs, MIN_ROWS)))


def real_samples(draft: Draft) -> list[Arrays]:
    """As many held-out samples as a bundle has room for."""
    signature, held_out = draft.original.signature, draft.split.held_out
    by_graph: dict[Lengths, list[Arrays]] = {}
    for sample in for_every_graph(held_out, signature):
        by_graph.setdefault(signature.graph_for(signature.lengths_of(sample)), []).append(sample)
    return [sample for own in by_graph.values() for sample in own[: _rows(signature, held_out[0])]]


def _covering_levels(samples: Sequence[Arrays], levels: Levels) -> list[Arrays]:
    """The samples brought within the levels, and two more at their very ends."""

    def scaled(sample: Arrays, end: int | None) -> Arrays:
        changed = dict(sample)
        for name, (low, high) in levels.items():
            peak, inside = float(row_peaks(sample[name])[0]) or 1.0, (1.01 * low, 0.99 * high)
            changed[name] = sample[name] * np.float32(
                (np.clip(peak, *inside) if end is None else inside[end]) / peak
            )
        return changed

    ends = [scaled(samples[end], end) for end in (0, 1)] if levels else []
    return [*(scaled(sample, None) for sample in samples), *ends]


def inside_bounds(draft: Draft, samples: Sequence[Arrays], bounds: Mapping[str, Any]) -> Sequence[Arrays]:
    """Made-up samples as an integer-only file takes them."""
    if draft.stored_origin != MADE_UP:
        return samples
    return [
        one | {name: within(own, one[name]).astype(one[name].dtype) for name, own in bounds.items()}
        for one in samples
    ]


def stored_cases(draft: Draft, samples: Sequence[Arrays], levels: Levels) -> list[Case]:
    signature = draft.original.signature
    samples = decoder_prefixes(samples[: MIN_ROWS if signature.only_streams else None], signature)
    values = OUTPUT_VALUES * min(len(signature.graphs), MANY_GRAPHS // 2)
    return cases_of(_covering_levels(samples, levels), draft.original, values)


def candidate_samples(draft: Draft) -> Iterator[list[Arrays]]:
    """Sets of samples to store, each quieter than the last. Use the first that the file handles well."""
    original, split = draft.original, draft.split
    if draft.stored_origin != MADE_UP:
        yield real_samples(draft)
        return
    signature = original.signature
    profile = profile_of(signature, split.typical) if split.typical else None
    for attempt, amplitude in enumerate(AMPLITUDES, 1):
        # Far from any seed with which the user's own data may have been drawn.
        made_up = synthetic_samples(original, draft.options.seed + (attempt << 40), profile, amplitude)
        first = list(islice(made_up, len(signature.graphs)))
        yield [*first, *islice(made_up, len(first) * (_rows(signature, first[-1]) - 1))]
