"""Whole sequences through a stream."""

from __future__ import annotations

from attn_runtime.arrays import Arrays
from attn_runtime.streams.cursor import Engine
from attn_runtime.streams.session import Stream, sequence_inputs


def opened_for(engine: Engine, row: Arrays) -> tuple[Stream, Arrays]:
    """A stream that has the row's other inputs, and the sequences to feed it."""
    sequences = {spec.name: row[spec.name] for spec in sequence_inputs(engine.bundle.manifest)}
    others = {name: array for name, array in row.items() if name not in sequences}
    return Stream(engine, others or None), sequences


def whole_run(engine: Engine, row: Arrays) -> Arrays:
    stream, sequences = opened_for(engine, row)
    outputs = stream.outputs | stream.feed(sequences)
    return {spec.name: outputs[spec.name] for spec in engine.bundle.manifest.signature.outputs}
