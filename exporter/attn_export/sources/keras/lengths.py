"""Find which free axes of a Keras model's inputs go together, and choose the lengths to export."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from attn_export.data.dataset import Data
from attn_export.model.original import run_eagerly
from attn_export.options import MAX_LENGTHS, TEXT_LENGTHS, Options
from attn_export.sources.keras.interface import Interface
from attn_export.sources.keras.padding import PROBE_LENGTH, with_padding
from attn_export.sources.keras.tensors import record_repeatable, with_outputs
from attn_runtime.bundle.signature import SEQ, Axis, Signature, TensorSpec
from attn_runtime.errors import AttnError

Place = tuple[str, int]  # an input's name, and a position in its shape
Group = tuple[Place, ...]  # places that always have one length
_MOST_TO_SPLIT = 8  # the search tries a group's subsets


def signature_of(model: Any, interface: Interface, options: Options, data: Data | None) -> Signature:
    batch = options.batch or interface.batch or 1

    def at(lengths: Mapping[Group, Sequence[int]]) -> Signature:
        bare = _input_signature(interface, batch, lengths)
        return with_padding(interface.forward, with_outputs(model, interface.forward, bare), data)

    specs = {spec.name: spec for spec in interface.inputs}
    places = [(spec.name, position) for spec in interface.inputs for position in spec.length_axes]
    if not places:
        first = interface.inputs[0]
        if options.lengths not in ((), first.shape[1:2]):
            raise AttnError(
                f"--seq-len does not apply: input {first.name!r} is fixed at {first.shape_text()}. "
                "Leave the flag out, or build the model with None as its length."
            )
        return at({})

    seen = {place: _length_in(data, specs[place[0]], place[1]) for place in places}
    known = next(filter(None, seen.values()), None)
    given = {place: options.lengths[-1] if options.lengths else seen[place] or known for place in places}
    groups = _groups(model, interface, batch, {place: given[place] or TEXT_LENGTHS[0] for place in places})
    if options.lengths:
        if len(options.lengths) ** len(groups) > MAX_LENGTHS:
            raise AttnError(
                f"the model has {len(groups)} free lengths, so --seq-len asks for "
                f"{len(options.lengths) ** len(groups)} graphs; the limit is {MAX_LENGTHS}. List fewer."
            )
        return at(dict.fromkeys(groups, options.lengths))

    def only_length(group: Group) -> tuple[int]:
        spec, length = specs[group[0][0]], given[group[0]]
        if length is None:
            raise AttnError(
                f"input {spec.name!r} is {spec.shape_text()}, and files have fixed shapes. Give --seq-len N."
            )
        return (length,)

    def text_lengths(group: Group) -> tuple[int, ...]:
        longest = given[group[0]] or TEXT_LENGTHS[-1]
        steps = TEXT_LENGTHS if len(groups) == 1 else TEXT_LENGTHS[1:2]  # each combination is a graph
        return (*(length for length in steps if length < longest and not options.is_integer_only), longest)

    holds_ids = {group: len(specs[group[0][0]].shape) == 2 for group in groups}
    wanted = {group: (text_lengths if holds_ids[group] else only_length)(group) for group in groups}
    signature = at(wanted)
    pairs = zip(groups, signature.axes, strict=True)
    allowed = {group: axis.lengths if axis.pads else only_length(group) for group, axis in pairs}
    return signature if allowed == wanted else at(allowed)


def _length_in(data: Data | None, spec: TensorSpec, position: int) -> int | None:
    sample = data.first_array(spec.name) if data else None
    fits = sample is not None and len(spec.shape) - sample.ndim in (0, 1)
    return sample.shape[position - len(spec.shape)] if sample is not None and fits else None


def _input_signature(interface: Interface, batch: int, lengths: Mapping[Group, Sequence[int]]) -> Signature:
    """Still without its outputs. The axes are seq, seq_2 and so on."""
    names = {group: f"{SEQ}_{index + 1}" if index else SEQ for index, group in enumerate(lengths)}
    name_at = {place: name for group, name in names.items() for place in group}
    inputs = tuple(
        replace(spec, shape=tuple(name_at.get((spec.name, at), size) for at, size in enumerate(spec.shape)))
        for spec in interface.inputs
    )
    return Signature(inputs, (), batch, tuple(Axis(names[group], tuple(lengths[group])) for group in lengths))


def _groups(model: Any, interface: Interface, batch: int, given: dict[Place, int]) -> list[Group]:
    """Places whose length can change while the others keep theirs make an axis of their own."""
    places = list(given)
    if not 1 < len(places) <= _MOST_TO_SPLIT:
        return [tuple(places)]
    base = {place: min(length, PROBE_LENGTH) for place, length in given.items()}

    def shaped(shorter: Group) -> Signature:
        sizes = {
            place: math.ceil(length / 2) if place in shorter else length for place, length in base.items()
        }
        return _input_signature(interface, batch, {(place,): (size,) for place, size in sizes.items()})

    def runs(signature: Signature) -> bool:
        shapes = {spec: signature.shape(spec, batch, signature.graphs[0]) for spec in signature.inputs}
        try:
            run_eagerly(interface.forward, {spec.name: np.ones(shapes[spec], spec.dtype) for spec in shapes})
        except Exception:  # users' layers may raise anything
            return False
        return True

    record_repeatable(model, interface.forward, shaped(()))  # before anything really runs
    groups: list[Group] = []
    for length in dict.fromkeys(given.values()):
        rest = tuple(place for place in places if given[place] == length)
        while rest:
            # Half of 2 is 1, which would broadcast against any length.
            sizes = range(1, len(rest) // 2 + 1) if length > 2 else ()
            subsets = (subset for size in sizes for subset in combinations(rest, size))
            groups.append(next((subset for subset in subsets if runs(shaped(subset))), rest))
            rest = tuple(place for place in rest if place not in groups[-1])
    return sorted(groups, key=lambda group: places.index(group[0]))
