"""The answers that are judged: those of `run` and, if the bundle streams, those of a stream."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, cycle, takewhile

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.model import Model
from attn_runtime.streams.names import STEP
from attn_runtime.streams.stream import piece
from attn_runtime.verify.measures import STREAMED, kept_tokens

PIECES = (1, 2, 1, 13, 1, 1, 70, 1)  # single positions, padded chunks and whole ones


def judged_signature(model: Model) -> Signature:
    """With each output that a stream gives too, once more."""
    signature, step = model.signature, model.bundle.manifest.entry(STEP)
    names = {spec.name for spec in step.outputs} if step and not signature.only_streams else ()
    again = (
        replace(spec, name=STREAMED + spec.name)
        for spec in signature.outputs
        if f"{STEP}/{spec.name}" in names
    )
    return replace(signature, outputs=(*signature.outputs, *again))


def _streamed(model: Model, row: Arrays, whole: Arrays) -> Arrays:
    """As far as the stream takes the row. From any padding that it refuses on, `whole` stands in."""
    stream, sequences = model.runner.stream_for(row)
    length = next(iter(sequences.values())).shape[1]
    for spec in stream.signature.inputs:
        if spec.least:
            length = int(np.flatnonzero(~inputs.real_positions(sequences[spec.name])).min(initial=length))
    outputs = {spec.name: whole[spec.name].copy() for spec in stream.signature.outputs}
    for stop in (*takewhile(length.__gt__, accumulate(cycle(PIECES))), length):
        if (start := stream.position) < stop:
            for name, array in stream.feed(piece(sequences, start, stop)).items():
                outputs[name][:, start:stop] = array
    return {STREAMED + name: array for name, array in outputs.items()}


def _logits_at(model: Model, row: Arrays, expected: Arrays) -> Arrays:
    """Only at the positions that are compared; zeros elsewhere. Every other one is a step of its own."""
    stream, sequences = model.runner.stream_for(row)
    (spec,), length = stream.signature.outputs, next(iter(sequences.values())).shape[1]
    logits = np.zeros((1, length, expected[spec.name].shape[2]), np.float32)
    for number, at in enumerate(kept_tokens(length, expected[spec.name].shape[1]).tolist()):
        if number % 2 and stream.position < at:
            stream.advance(piece(sequences, stream.position, at))
        logits[:, at] = stream.advance(piece(sequences, stream.position, at + 1))[spec.name][:, 0]
    return stream.outputs | {spec.name: logits}


def answers(model: Model, given: Arrays, expected: Arrays) -> Arrays:
    """`expected` are the original's outputs, which may be thinned."""
    if not model.bundle.manifest.entry(STEP):
        return model.run(given)
    arrays, count, _ = inputs.validate(model.signature, given)
    rows = [inputs.take_rows(arrays, [row]) for row in range(count)]
    if model.signature.only_streams:
        parts = [_logits_at(model, row, expected) for row in rows]
        return parts[0] if count == 1 else inputs.concatenate(parts)
    whole = model.run(given)
    return whole | inputs.concatenate(
        [_streamed(model, row, inputs.take_rows(whole, [at])) for at, row in enumerate(rows)]
    )
