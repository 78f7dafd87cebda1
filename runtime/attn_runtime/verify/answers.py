"""The answers that are judged: those of `run` and, if the bundle streams, those of a stream."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, cycle, takewhile

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.hops import Pace
from attn_runtime.bundle.signature import Signature
from attn_runtime.model import Model
from attn_runtime.streams.names import MAX_WANTED, STEP
from attn_runtime.streams.readings import length_of, piece
from attn_runtime.verify.measures import MIDWAY, STREAMED, kept_tokens

PIECES = (1, 2, 1, 13, 1, 1, 70, 1)  # single positions, padded chunks and whole ones


def judged_signature(model: Model) -> Signature:
    """With each output that a stream gives too, once more."""
    signature, step = model.signature, model.bundle.manifest.entry(STEP)
    if not step or signature.only_streams:
        return signature
    names = {spec.name for spec in step.outputs}
    streamed = [spec for spec in signature.outputs if f"{STEP}/{spec.name}" in names]
    again = [replace(spec, name=STREAMED + spec.name) for spec in streamed]
    again += [replace(spec, name=MIDWAY + spec.name) for spec in streamed if spec.name in judged_midway(step)]
    return replace(signature, outputs=(*signature.outputs, *again))


def judged_midway(step: Signature) -> list[str]:
    return list(step.hops.answers) if step.hops and step.hops.checks_midway else []


def streamed_length(step: Signature, row: Arrays) -> int:
    """How far a stream takes a row: up to any padding that it refuses."""
    least = {spec.name: spec.least for spec in step.inputs}
    sequences = {name: array for name, array in row.items() if f"{STEP}/{name}" in least}
    length = length_of(sequences)
    for name, array in sequences.items():
        if least[f"{STEP}/{name}"]:
            length = int(np.flatnonzero(~inputs.real_positions(array)).min(initial=length))
    return length


def _streamed(model: Model, step: Signature, row: Arrays, whole: Arrays) -> Arrays:
    """From any padding that the stream refuses on, `whole` stands in."""
    (stream, sequences), length, hops = model.runner.stream_for(row), streamed_length(step, row), step.hops
    names = [spec.name for spec in stream.signature.outputs]
    paces = hops.sequences if hops else dict.fromkeys(names, Pace())
    outputs = {STREAMED + name: whole[name].copy() for name in names}
    outputs |= {MIDWAY + name: whole[name] for name in judged_midway(step)}
    size, middle = (hops.size, hops.midway(length) if hops.checks_midway else 0) if hops else (1, 0)
    pieces = (count * size - size // 2 for count in cycle(PIECES))  # most end inside a hop
    for stop in sorted({*takewhile(length.__gt__, accumulate(pieces)), middle, length} - {0}):
        start = stream.position
        for name, array in stream.feed(piece(sequences, start, stop)).items():
            if name in paces:
                outputs[STREAMED + name][:, paces[name].count(start) : paces[name].count(stop)] = array
                continue
            if stop == middle:
                outputs[MIDWAY + name] = array
            if stop == length_of(sequences):
                outputs[STREAMED + name] = array
    return outputs


def _logits_at(model: Model, row: Arrays, expected: Arrays) -> Arrays:
    """Only at the positions that are compared.

    In turn, one ends a prompt, is a step of its own, and comes before a draft that is then trimmed.
    """
    stream, sequences = model.runner.stream_for(row)
    (spec,), length = stream.signature.outputs, length_of(sequences)
    logits = np.empty((1, *expected[spec.name].shape[1:]), np.float32)
    for number, at in enumerate(kept_tokens(length, expected[spec.name].shape[1]).tolist()):
        if number % 3 and stream.position < at:
            stream.advance(piece(sequences, stream.position, at))
        if number % 3 == 2:
            logits[:, number] = stream.feed(piece(sequences, at, at + MAX_WANTED))[spec.name][:, 0]
            stream.trim(stream.position - at - 1)
        else:
            logits[:, number] = stream.advance(piece(sequences, stream.position, at + 1))[spec.name][:, 0]
    return stream.outputs | {spec.name: logits}


def answers(model: Model, given: Arrays, expected: Arrays) -> Arrays:
    """`expected` are the original's outputs, which may be thinned."""
    step = model.bundle.manifest.entry(STEP)
    if not step:
        return model.run(given)
    arrays, count, _ = inputs.validate(model.signature, given)
    rows = [inputs.take_rows(arrays, [row]) for row in range(count)]
    if model.signature.only_streams:
        parts = [_logits_at(model, row, expected) for row in rows]
        return parts[0] if count == 1 else inputs.concatenate(parts)
    whole = model.run(given)
    return whole | inputs.concatenate(
        [_streamed(model, step, row, inputs.take_rows(whole, [at])) for at, row in enumerate(rows)]
    )
