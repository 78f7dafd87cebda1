"""Whole sequences through a stream."""

from __future__ import annotations

from typing import Any, Protocol

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.streams.stream import Stream, sequence_inputs


class Streaming(Protocol):
    bundle: Bundle

    def stream(self, given: Any = None) -> Stream: ...


def opened_for(model: Streaming, row: Arrays) -> tuple[Stream, Arrays]:
    """A stream that has the row's other inputs, and the sequences to feed it."""
    sequences = {spec.name: row[spec.name] for spec in sequence_inputs(model.bundle.manifest)}
    others = {name: array for name, array in row.items() if name not in sequences}
    return model.stream(others or None), sequences


def whole_run(model: Streaming, row: Arrays) -> Arrays:
    stream, sequences = opened_for(model, row)
    outputs = stream.outputs | stream.feed(sequences)
    return {spec.name: outputs[spec.name] for spec in model.bundle.manifest.signature.outputs}
