"""The forward passes of a stream's two entry points: the step, and the start, for unstreamed inputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from attn_export.model.original import BEFORE_LOGITS, Forward, Tensor, Tensors
from attn_export.model.tf_private import scratch_graph
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_export.streaming import history, summaries
from attn_export.streaming.full_graph import FullGraph
from attn_export.streaming.markers import MARK
from attn_export.streaming.rules import along_axes, elementwise, products, shapes, sliding
from attn_export.streaming.sequences import Sequences, in_step
from attn_export.streaming.step import Step
from attn_export.streaming.values import (
    Answer,
    CannotStream,
    Chunk,
    Clock,
    LooksAhead,
    Scores,
    Static,
    Value,
    opened,
)
from attn_runtime.bundle.hops import Hops, Pace
from attn_runtime.bundle.signature import BATCH, Role, Signature, TensorSpec
from attn_runtime.streams.names import NEW, START, STEP

RULES: dict[str, Any] = {
    kind: rule
    for rules in (along_axes, elementwise, products, shapes, sliding)
    for kind, rule in rules.RULES.items()
}


class Trace(NamedTuple):
    step: Step
    results: dict[str, Chunk | Answer]  # the outputs that a step gives
    values: dict[Any, Value]  # of every streamed tensor, by `Tensor.ref()`


def placeholder(spec: TensorSpec) -> Tensor:
    sizes: dict[Any, Any] = {BATCH: 1, NEW: 2}  # any other axis is a cache's, and stays open
    shape = [sizes.get(size) if isinstance(size, str) else size for size in spec.shape]
    return tf.compat.v1.placeholder(spec.dtype, shape)


def by_reading(length: int) -> Hops:
    return Hops(1, 0, length, {}, {})


def _hops_of(trace: Trace) -> Hops:
    """Hops end where the answers' last position does, or else the slowest output's."""
    size, summarised = trace.step.hops.size, trace.step.summarised
    clocks = {name: one.clock for name, one in trace.results.items() if isinstance(one, Chunk)}
    slowest = max(clocks.values(), key=lambda clock: (clock.pace.stride, clock.end), default=trace.step.clock)
    offset = -max(clock.end for clock in summarised or [slowest]) % size
    end = max(clock.end for clock in {*summarised, *clocks.values()} or [slowest])
    first = max((clock.pace.first for clock in summarised), default=1)
    answers = dict.fromkeys(
        (name for name in trace.results if name not in clocks), Pace(size, first + -(first + offset) % size)
    )
    sequences = {name: clock.pace for name, clock in clocks.items()}
    return Hops(size, offset, -(-(end + offset) // size), sequences, answers)


class StreamTracer:
    def __init__(self, survey: Survey, plan: Plan, dialect: Dialect, sequences: Sequences) -> None:
        self.sequences, self._dialect = sequences, dialect
        results = [spec.name for spec in survey.original.signature.outputs if spec.role is not Role.ATTENTION]
        self.graph = FullGraph(survey, plan, dialect, [spec.name for spec in sequences.inputs], results)

    def dry_trace(self, hops: Hops) -> Trace:
        """Traced only to learn which inputs, state and outputs a step has."""
        with scratch_graph():
            return self._trace(hops, placeholder)

    def find_hops(self) -> tuple[Hops, Trace]:
        """Each stride that a trace meets lengthens the hop, and a whole trace shows where hops end."""
        hops = by_reading(self.sequences.length)
        while True:
            try:
                trace = self.dry_trace(hops)
            except history.LongerHop as longer:
                hops = replace(hops, size=math.lcm(hops.size, longer.stride))
                continue
            found = _hops_of(trace)
            return found, trace if (found.offset, found.count) == (0, hops.count) else self.dry_trace(found)

    def _trace(self, hops: Hops, feed: Callable[[TensorSpec], Tensor]) -> Trace:
        graph = self.graph
        step = Step(graph, self._dialect, self.sequences.length, hops, feed)
        values: dict[Any, Value] = {}
        for spec in self.sequences.inputs:
            source, rows = graph.inputs[spec.name], step.input(in_step(spec, hops.size))
            rows = tf.reshape(rows, opened(source.shape, 1)) if hops.size > 1 else rows
            values[source.ref()] = Chunk(rows, tuple(source.shape), 1, step.clock)

        def value_of(tensor: Tensor) -> Value:
            return values.get(tensor.ref()) or Static(tensor, graph.constants.get(tensor.ref()))

        results: dict[str, Chunk | Answer] = {}
        try:
            for operation in (one for one in graph.streamed if one.inputs):
                made = _stepped(step, operation, list(map(value_of, operation.inputs)))
                values |= {old.ref(): new for old, new in zip(operation.outputs, made, strict=True)}
            for name, tensor in graph.outputs.items():
                operation, value = tensor.op, value_of(tensor)
                if isinstance(value, Answer):
                    results[name] = value
                elif isinstance(value, Chunk) and (value.axis == 1 or value.whole_for is not None):
                    results[name] = history.plain(step, value)
                elif not isinstance(value, Static):
                    raise CannotStream(f"output {name!r} does not have the positions as its second axis")
        except CannotStream as error:
            raise graph.refusal(operation, error) from None
        return Trace(step, results, values)

    def step(self, hops: Hops, inputs: Tensors) -> Tensors:
        step, results, _ = self._trace(hops, lambda spec: inputs[spec.name])
        outputs = {}
        for name, value in results.items():
            rate = step.on(value.clock).rate if isinstance(value, Chunk) else 1
            tensor = tf.reshape(value.tensor, [1, -1, rate, *value.shape[2:]]) if rate > 1 else value.tensor
            outputs[f"{STEP}/{name}"] = tensor
        return outputs | step.updates

    def start(self, step: Step, inputs: Tensors) -> Tensors:
        """The outputs that are the same for every position, and the tensors that `step` asks to be given."""
        graph = self.graph
        made = {tensor.ref(): inputs.get(f"{START}/{name}") for name, tensor in graph.inputs.items()}

        def tensor_of(old: Tensor) -> Tensor:
            return made[old.ref()] if old.ref() in made else tf.constant(graph.constants[old.ref()])

        for operation in (one for one in graph.given if one.inputs):
            results = graph.retrace(operation, list(map(tensor_of, operation.inputs)), self._dialect)
            made |= {
                old.ref(): tf.reshape(new, old.shape)
                for old, new in zip(operation.outputs, results, strict=True)
            }
        outputs = {
            f"{START}/{name}": tensor_of(one)
            for name, one in graph.outputs.items()
            if one.op not in graph.streamed
        }
        return outputs | {
            state.update: arrange(tensor_of(old)) for state, (old, arrange) in step.given.items()
        }


def _in_time(step: Step, values: list[Value]) -> tuple[Clock, list[Value]]:
    """The sequences that meet in an operation, each delayed until the latest has the same position."""
    timed = [one for one in values if isinstance(one, Chunk | Scores)]
    clock = max((one.clock for one in timed), key=lambda one: one.pace.first)
    if len({(one.clock, getattr(one, "lead", 0)) for one in timed}) == 1:
        return clock, values
    for one in timed:
        is_alike = (one.clock.length, one.clock.pace.stride) == (clock.length, clock.pace.stride)
        if not is_alike or (isinstance(one, Scores) and one.clock != clock):
            raise CannotStream("it joins sequences of different lengths or strides")
    return clock, [history.delayed(step, one, clock) if isinstance(one, Chunk) else one for one in values]


def _stepped(step: Step, operation: Any, values: list[Value]) -> list[Value]:
    if not all(output.shape.is_fully_defined() for output in operation.outputs):
        raise CannotStream("a shape in it depends on the input's values")
    if all(isinstance(one, Static) for one in values):  # it works on answers alone
        inputs = [step.static(one) for one in values if isinstance(one, Static)]
        made = step.graph.retrace(operation, inputs, step.dialect)
        return [
            Answer(old, None, tf.reshape(new, old.shape))
            for old, new in zip(operation.outputs, made, strict=True)
        ]
    chunk = values[0]
    if BEFORE_LOGITS in operation.name and isinstance(chunk, Chunk):
        return [replace(chunk, tensor=step.dialect.select_tokens(chunk.tensor, step.wanted, chunk.axis))]
    if operation.type not in RULES:
        raise CannotStream(f"it uses {operation.type}, for which there is no step")
    clock, values = _in_time(step, values)
    # A summary changes with each position, so whatever meets one has to be computed again for all of them.
    causes = [one.whole_for for one in values if isinstance(one, Chunk) and one.whole_for is not None]
    if operation.type != MARK and (causes or any(isinstance(one, Answer) for one in values)):
        cause = next(iter(causes), operation)
        if any(isinstance(one, Scores) for one in values):
            raise LooksAhead("its scores depend on a summary of the whole sequence", cause)
        values = [summaries.whole(step, one, cause) if isinstance(one, Chunk) else one for one in values]
    return list(RULES[operation.type](step.at(operation, clock), operation, values))


def forwards(survey: Survey, plan: Plan, dialect: Dialect) -> list[tuple[Signature, Forward]]:
    """Each entry point that the file has graphs for."""
    original = survey.original
    found = [] if original.signature.only_streams else [(original.signature, survey.lowered(plan, dialect))]
    if not original.stream:
        return found
    (step, *start), signature = original.stream, original.signature
    fed = {spec.name for spec in step.inputs}
    sequences = Sequences.along(
        signature, next(one for one in signature.inputs if f"{STEP}/{one.name}" in fed)
    )
    tracer, hops = StreamTracer(survey, plan, dialect, sequences), step.hops or by_reading(sequences.length)
    found.append((step, partial(tracer.step, hops)))
    if start:
        found.append((start[0], partial(tracer.start, tracer.dry_trace(hops).step)))
    return found
