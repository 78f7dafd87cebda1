"""Decide whether a model streams, and find the signatures of its step and its start."""

from dataclasses import replace

import tensorflow as tf

from attn_export.data.cases import takes_prefix
from attn_export.model.original import Tensor
from attn_export.model.tf_private import scratch_graph
from attn_export.model.tracing import LayerError
from attn_export.quantize.plan import Plan, Projection
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_export.streaming.causality import inputs_that_refuse_padding, require_causal
from attn_export.streaming.graphs import StreamTracer, Trace, placeholder
from attn_export.streaming.prefixes import require_same_pace
from attn_export.streaming.sequences import candidates, in_step
from attn_export.streaming.step import Step
from attn_runtime.arrays import Array
from attn_runtime.bundle.hops import Hops, Pace
from attn_runtime.bundle.signature import BATCH, Axis, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.streams.names import CACHE, NEW, START, STEP, WANTED, distances_name

# The static sizes. They are few, as only tflite-runtime uses them, and it packs the weights again for each.
CHUNK, FIRST_CACHE, CACHE_FACTOR = 64, 128, 4


class _Shapes(Dialect):
    """For traces that never run. With the weights, each would hold a copy of them."""

    def multiply(self, x: Tensor, projection: Projection) -> Tensor:
        return x[..., :1] + projection.bias

    def constant(self, site: str, values: Array) -> Tensor:
        return tf.raw_ops.Placeholder(dtype=values.dtype, shape=values.shape)


def _cache_sizes(length: int) -> tuple[int, ...]:
    sizes = (FIRST_CACHE * CACHE_FACTOR**power for power in range(4))
    return (*(size for size in sizes if size < length), length)


def _derived(survey: Survey, draft: Plan) -> tuple[StreamTracer, Hops, Trace]:
    """Along the first of the likely inputs for which the model has a step."""
    errors = []
    for sequences in candidates(survey.original.signature):
        if sequences.length < 2:
            raise AttnError("--stream needs room for earlier positions. Give a --seq-len of 2 or more.")
        try:
            tracer = StreamTracer(survey, draft, _Shapes(), sequences)
            hops, trace = tracer.find_hops()
            if not survey.original.signature.only_streams:  # those models are ours, and causal
                require_causal(survey.original, sequences, trace)
            names = [spec.name for spec in sequences.inputs]
            if hops.answers and takes_prefix(survey.original, names, middle := hops.midway(sequences.length)):
                require_same_pace(survey, draft, sequences, trace, middle)
                hops = replace(hops, checks_midway=True)
            return tracer, hops, trace
        except LayerError as error:
            errors.append(error)
    raise errors[0]


def _axes(step: Step) -> tuple[Axis, ...]:
    is_free, count = not step.blocks, step.hops.count
    chunks = sorted({1, min(CHUNK if is_free else min(step.blocks), count)})
    axes = [Axis(NEW, tuple(chunks), pads=True, is_free=is_free)]
    for axis, slots in sorted(step.cache_slots.items()):
        if all(spec.name != distances_name(axis) for spec in step.inputs):
            raise AttnError(
                "the model's attention has no mask that is built from the length alone, so a stream "
                "could not hide the empty places of its cache. Add a causal one, or export without --stream."
            )
        axes.append(Axis(axis, _cache_sizes(slots) if axis == CACHE else (slots,), pads=True, is_free=True))
    return tuple(axes)


def _step_entry(survey: Survey, tracer: StreamTracer, hops: Hops, trace: Trace) -> Signature:
    original, sequences, step = survey.original, tracer.sequences, trace.step
    unpadded = (
        set() if original.signature.only_streams else inputs_that_refuse_padding(original, sequences, trace)
    )
    own = {in_step(spec, hops.size) for spec in sequences.inputs if spec.name in unpadded}
    inputs = tuple(replace(spec, least=1) if spec in own else spec for spec in step.inputs)
    results = []
    for spec in original.signature.outputs:
        if spec.name in hops.answers:
            results.append(
                replace(spec, name=f"{STEP}/{spec.name}", shape=(BATCH, *trace.results[spec.name].shape[1:]))
            )
        elif spec.name in hops.sequences:
            results.append(in_step(spec, hops.size // hops.sequences[spec.name].stride))
    if any(spec.name == WANTED for spec in inputs):
        results = [replace(spec, shape=(BATCH, None, *spec.shape[2:])) for spec in results]
    shapes = {
        spec.name: tuple(NEW if size in step.cache_slots else size for size in spec.shape) for spec in inputs
    }
    updates = [TensorSpec(state.update, "float32", shapes[state.input]) for state in step.state]
    is_usual = hops.size == 1 and not hops.answers and set(hops.sequences.values()) <= {Pace()}
    outputs, state = (*results, *updates), tuple(step.state)
    return Signature(inputs, outputs, 1, _axes(step), STEP, state, hops=None if is_usual else hops)


def with_stream(survey: Survey, draft: Plan) -> Survey:
    original, signature = survey.original, survey.original.signature
    if signature.batch > 1 and not original.any_batch:
        raise AttnError(
            f"--stream takes one sequence at a time, and the model fixes its batch at {signature.batch}. "
            "Build it without a batch size, and load its weights."
        )
    tracer, hops, trace = _derived(survey, draft)
    entries, step = [_step_entry(survey, tracer, hops, trace)], trace.step
    longest = signature.sizes(signature.graphs[-1])
    given = [
        replace(spec, name=f"{START}/{spec.name}")
        for spec in signature.inputs
        if spec not in tracer.sequences.inputs
    ]
    with scratch_graph():
        static = (
            replace(spec, shape=tuple(longest.get(size, size) for size in spec.shape)) for spec in given
        )
        started = tracer.start(step, {spec.name: placeholder(spec) for spec in static})
    if started and not given:
        raise AttnError(
            "an output of the model does not depend on its input. Remove it, or export without --stream."
        )
    if given:
        used = {size for spec in given for size in spec.shape}
        kept = tuple(
            replace(axis, lengths=axis.lengths[-1:], is_free=False)
            for axis in signature.axes
            if axis.name in used
        )
        made = tuple(TensorSpec(name, y.dtype.name, (BATCH, *y.shape[1:])) for name, y in started.items())
        entries.append(Signature(tuple(given), made, 1, kept, START, tuple(step.given)))
    return replace(survey, original=replace(original, stream=tuple(entries)))
