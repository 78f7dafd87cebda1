"""The forward passes of a stream's two entry points: the step, and the start, for unstreamed inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from attn_export.model.original import BEFORE_LOGITS, Forward, Tensor, Tensors
from attn_export.model.tf_private import scratch_graph
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_export.streaming.full_graph import FullGraph
from attn_export.streaming.rules import along_axes, elementwise, products, shapes
from attn_export.streaming.step import Step
from attn_export.streaming.values import CannotStream, Chunk, Static, Value
from attn_runtime.bundle.signature import BATCH, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.streams.names import NEW, START, STEP

RULES: dict[str, Any] = {**along_axes.RULES, **elementwise.RULES, **products.RULES, **shapes.RULES}


@dataclass(frozen=True)
class Sequences:
    """Which of a model's tensors have the stream's positions as their second axis."""

    length: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, signature: Signature) -> Sequences:
        """The stream runs along the size that an input and an output both have as their second axis."""
        sizes = {spec.shape[1] for spec in signature.inputs if spec.shape[1:]} - {None, 1}
        candidates = [
            spec for spec in signature.outputs if spec.role is not Role.ATTENTION and spec.shape[1:]
        ]
        found = [spec.shape[1] for spec in candidates if spec.shape[1] in sizes]
        if not found:
            given, made = (
                ", ".join(spec.shape_text() for spec in side)
                for side in (signature.inputs, signature.outputs)
            )
            raise AttnError(
                f"--stream needs an output for each position, and the model takes {given} and gives {made}. "
                "End it before it pools or picks the last position, or export without --stream."
            )
        size = min(found, key=lambda one: isinstance(one, int))  # a free axis, if there is one
        inputs, outputs = (
            tuple(spec for spec in side if spec.shape[1:2] == (size,))
            for side in (signature.inputs, candidates)
        )
        return cls(signature.sizes(signature.graphs[-1]).get(size, size), inputs, outputs)  # type: ignore[arg-type]


def in_step(spec: TensorSpec) -> TensorSpec:
    return replace(spec, name=f"{STEP}/{spec.name}", shape=(BATCH, NEW, *spec.shape[2:]))


def placeholder(spec: TensorSpec) -> Tensor:
    sizes: dict[Any, Any] = {BATCH: 1, NEW: 1}  # any other axis is a cache's, and stays open
    shape = [sizes.get(size) if isinstance(size, str) else size for size in spec.shape]
    return tf.compat.v1.placeholder(spec.dtype, shape)


class StreamTracer:
    def __init__(self, survey: Survey, plan: Plan, dialect: Dialect) -> None:
        signature, self._dialect = survey.original.signature, dialect
        self.sequences = Sequences.of(signature)
        results = [spec.name for spec in signature.outputs if spec.role is not Role.ATTENTION]
        self.graph = FullGraph(survey, plan, dialect, [spec.name for spec in self.sequences.inputs], results)

    def dry_step(self) -> tuple[Step, Tensors]:
        """A step of one position, traced only to learn which inputs, state and outputs a step has."""
        with scratch_graph():
            return self.step(placeholder)

    def step(self, feed: Callable[[TensorSpec], Tensor]) -> tuple[Step, Tensors]:
        graph = self.graph
        step = Step(graph, self._dialect, self.sequences.length, feed)
        values: dict[Any, Value] = {}
        for spec in self.sequences.inputs:
            source = graph.inputs[spec.name]
            values[source.ref()] = Chunk(step.input(in_step(spec)), tuple(source.shape), 1)

        def value_of(tensor: Tensor) -> Value:
            if tensor.op not in graph.streamed:
                return Static(tensor, graph.constants.get(tensor.ref()))
            if tensor.ref() not in values:
                raise graph.refusal(
                    tensor.op, "its state after the last position is read, where only its sequence may be"
                )
            return values[tensor.ref()]

        for operation in (one for one in graph.streamed if one.inputs):
            try:
                results = _stepped(step.at(operation), operation, list(map(value_of, operation.inputs)))
            except CannotStream as reason:
                raise graph.refusal(operation, str(reason)) from None
            values |= {old.ref(): new for old, new in zip(operation.outputs, results, strict=False)}

        outputs = {}
        for name, tensor in graph.outputs.items():
            value = value_of(tensor)
            if (
                isinstance(value, Chunk)
                and value.axis == 1
                and value.shape[1] == step.length
                and not value.lead
            ):
                outputs[f"{STEP}/{name}"] = value.tensor
            elif not isinstance(value, Static):
                raise graph.refusal(
                    tensor.op, f"output {name!r} does not have the positions as its second axis"
                )
        return step, outputs | step.updates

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


def _stepped(step: Step, operation: Any, values: list[Value]) -> list[Value]:
    chunk = values[0]
    if BEFORE_LOGITS in operation.name and isinstance(chunk, Chunk):
        return [replace(chunk, tensor=tf.gather(chunk.tensor, step.last, axis=chunk.axis))]
    if operation.type not in RULES:
        raise CannotStream(f"it uses {operation.type}, for which there is no step")
    if not all(output.shape.is_fully_defined() for output in operation.outputs):
        raise CannotStream("a shape in it depends on the input's values")
    return list(RULES[operation.type](step, operation, values))


def forwards(survey: Survey, plan: Plan, dialect: Dialect) -> list[tuple[Signature, Forward]]:
    """Each entry point that the file has graphs for."""
    original = survey.original
    found = [] if original.signature.only_streams else [(original.signature, survey.lowered(plan, dialect))]
    if not original.stream:
        return found
    tracer, (step, *start) = StreamTracer(survey, plan, dialect), original.stream
    found.append((step, lambda inputs: tracer.step(lambda spec: inputs[spec.name])[1]))
    if start:
        found.append((start[0], partial(tracer.start, tracer.dry_step()[0])))
    return found
