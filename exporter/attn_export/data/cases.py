"""Parity cases: samples grouped by length, with the original's answers to exactly those samples."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import cycle, islice

import keras
import numpy as np

from attn_export.data.samples import batches_of, in_batches
from attn_export.data.synthetic import DECODED_TOKENS, synthetic_samples
from attn_export.model.keras_private import without_input_checks
from attn_export.model.original import Forward, Original
from attn_export.model.patches import overridden, walk
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Lengths, Role, Signature
from attn_runtime.streams.names import STEP
from attn_runtime.verify.answers import judged_midway, streamed_length
from attn_runtime.verify.measures import MIDWAY, thin
from attn_runtime.verify.parity import GRAPH_SAMPLES, Case

MIN_ROWS = 2  # with fewer, an output that ignores its input could pass
MANY_GRAPHS = 8
JUDGED_VALUES = 8 << 20  # of each output; more would add memory and no certainty


def cases_of(samples: Sequence[Arrays], original: Original, values: int = JUDGED_VALUES) -> list[Case]:
    """One case for each length. Outputs are thinned to about `values` in all."""
    signature = original.signature
    groups: dict[Lengths, list[Arrays]] = {}
    for sample in samples:
        groups.setdefault(signature.lengths_of(sample), []).append(sample)
    cases, each = [], values // len(samples)
    widths = (spec.shape[-1] for spec in signature.outputs if spec.role is Role.LOGITS)
    positions = next((_kept(each, width) for width in widths if isinstance(width, int)), None)
    for _, own in sorted(groups.items(), key=lambda item: item[0]):
        answers = [
            _thinned(expected_of(original, batch, positions), each) for batch in batches_of(own, original)
        ]
        cases.append(Case(inputs.concatenate(own), inputs.concatenate(answers)))
    return cases


def answers_to(case: Case, original: Original, forward: Forward) -> Arrays:
    """Another forward pass's, with logits only where the case has them."""
    logits = (spec.name for spec in original.signature.outputs if spec.role is Role.LOGITS)
    return in_batches(
        original, forward, case.inputs, next((case.expected[one].shape[1] for one in logits), None)
    )


def expected_of(original: Original, batch: Arrays, positions: int | None = None) -> Arrays:
    """The original's outputs and, if a stream gives answers for the sequence so far, those halfway."""
    outputs, step = original.expected(batch, positions), next(iter(original.stream), None)
    if not (step and step.hops and (names := judged_midway(step))):
        return outputs
    fed = [spec.name.removeprefix(f"{STEP}/") for spec in step.inputs]
    rows = (inputs.take_rows(batch, [row]) for row in range(inputs.row_count(batch)))
    lengths = np.array([step.hops.midway(streamed_length(step, row)) for row in rows])
    outputs |= {MIDWAY + name: outputs[name].copy() for name in names}
    for length in set(lengths.tolist()) - {0}:
        early = _on_prefix(original, inputs.take_rows(batch, lengths == length), fed, length)
        for name in names:
            outputs[MIDWAY + name][lengths == length] = early[name]
    return outputs


def any_length(original: Original) -> AbstractContextManager[None]:
    """A model may declare a fixed length, which most layers do not need."""
    models = (one for one in walk(original.root).values() if isinstance(one, keras.Model))
    return overridden((model, without_input_checks()) for model in models)


def _on_prefix(original: Original, batch: Arrays, sequences: Collection[str], length: int) -> Arrays:
    prefix = {name: array[:, :length] if name in sequences else array for name, array in batch.items()}
    if any(spec.name in sequences and 1 in spec.length_axes for spec in original.signature.inputs):
        return original.expected(prefix)
    with any_length(original):
        return original.run(original.forward, prefix)


def takes_prefix(original: Original, sequences: Collection[str], length: int) -> bool:
    """Whether the original answers for the first positions alone."""
    sample = _resized(original.signature, next(synthetic_samples(original, 0)), original.signature.graphs[-1])
    try:
        _on_prefix(original, sample, sequences, length)
    except Exception:  # users' layers may raise anything
        return False
    return True


def for_every_graph(samples: Sequence[Arrays], signature: Signature) -> list[Arrays]:
    """The samples, and copies cut or repeated so that every graph, and padding itself, is tried."""
    lengths = [signature.lengths_of(sample) for sample in samples]
    counts, donors, added = Counter(map(signature.graph_for, lengths)), cycle(samples), []
    if signature.only_streams and len(samples) >= MIN_ROWS and not signature.graphs[1:]:
        return list(samples)  # a stream has no padding
    rows = MIN_ROWS if len(signature.graphs) > MANY_GRAPHS else min(GRAPH_SAMPLES, len(samples))
    for graph in signature.graphs:
        added += [_resized(signature, one, graph) for one in islice(donors, max(rows - counts[graph], 0))]
    if signature.pads and all(one in signature.graphs for one in lengths):
        firsts = ((axis.lengths[0], axis.pads) for axis in signature.axes)
        short = tuple(length - (length + 2) // 4 if pads else length for length, pads in firsts)
        added += [_resized(signature, one, short) for one in islice(donors, MIN_ROWS)]
    return [*samples, *added]


def decoder_prefixes(samples: Sequence[Arrays], signature: Signature) -> list[Arrays]:
    """A decoder's samples, cut short: each position costs a step and a whole vocabulary of logits."""
    if not signature.only_streams:
        return list(samples)
    return [inputs.trim(signature, signature.inputs, one, (DECODED_TOKENS,)) for one in samples]


def with_longest(samples: Sequence[Arrays], original: Original) -> list[Arrays]:
    """A language model's passages are short, so they are joined into one more, which tries a long cache."""
    if not original.longest_sample:
        return list(samples)
    joined = inputs.concatenate(list(samples[::-1]), axis=1)
    return [*samples, _resized(original.signature, joined, (original.longest_sample,))]


def _kept(values: int, width: int) -> int:
    return max(values // width, 8)


def _thinned(outputs: Arrays, values: int) -> Arrays:
    return {name: thin(array, _kept(values, array.shape[-1])) for name, array in outputs.items()}


def _resized(signature: Signature, sample: Arrays, lengths: Lengths) -> Arrays:
    resized, sizes = dict(sample), signature.sizes(lengths)
    # Keras's results at padded positions depend on the length, so a shorter copy has real tokens only.
    ids = (spec for spec in signature.inputs if spec.role is Role.TOKENS and lengths not in signature.graphs)
    real = {spec.shape[1]: np.nonzero(sample[spec.name])[1] for spec in ids if sample[spec.name].any()}
    for spec in signature.inputs:
        for at, axis in spec.length_axes.items():
            places = np.resize(real.get(axis, np.arange(resized[spec.name].shape[at])), sizes[axis])
            resized[spec.name] = resized[spec.name].take(places, at)
    return resized
