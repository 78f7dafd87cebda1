"""Decide whether a model streams, and find the signatures of its step and its start."""

from __future__ import annotations

from dataclasses import replace

from attn_export.model.tf_private import scratch_graph
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_export.streaming.causality import inputs_that_refuse_padding, require_causal
from attn_export.streaming.graphs import Sequences, StreamTracer, in_step, placeholder
from attn_runtime.bundle.signature import BATCH, Axis, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.streams.names import CACHE, LAST, NEW, START, STEP, distances_name

# The static sizes. They are few, as only tflite-runtime uses them, and it packs the weights again for each.
CHUNK, FIRST_CACHE, CACHE_FACTOR = 64, 128, 4


def _cache_sizes(length: int) -> tuple[int, ...]:
    sizes = (FIRST_CACHE * CACHE_FACTOR**power for power in range(4))
    return (*(size for size in sizes if size < length), length)


def with_stream(survey: Survey, draft: Plan) -> Survey:
    original, signature = survey.original, survey.original.signature
    if signature.batch > 1 and not original.any_batch:
        raise AttnError(
            f"--stream takes one sequence at a time, and the model fixes its batch at {signature.batch}. "
            "Build it without a batch size, and load its weights."
        )
    sequences = Sequences.of(signature)
    if sequences.length < 2:
        raise AttnError("--stream needs room for earlier positions. Give a --seq-len of 2 or more.")
    unpadded: set[str] = set()
    if not signature.only_streams:  # those models are ours, and causal
        require_causal(original, sequences)
        unpadded = inputs_that_refuse_padding(original, sequences)

    tracer, longest = StreamTracer(survey, draft, Dialect()), signature.sizes(signature.graphs[-1])
    given = [
        replace(spec, name=f"{START}/{spec.name}")
        for spec in signature.inputs
        if spec not in sequences.inputs
    ]
    step, outputs = tracer.dry_step()
    with scratch_graph():
        static = (
            replace(spec, shape=tuple(longest.get(size, size) for size in spec.shape)) for spec in given
        )
        started = tracer.start(step, {spec.name: placeholder(spec) for spec in static})
    own = {in_step(spec) for spec in sequences.inputs if spec.name in unpadded}
    inputs = tuple(replace(spec, least=1) if spec in own else spec for spec in step.inputs)
    names = {spec.name for spec in inputs}
    results = [spec for spec in map(in_step, sequences.outputs) if spec.name in outputs]
    results = [
        replace(spec, shape=(BATCH, 1, *spec.shape[2:])) if LAST in names else spec for spec in results
    ]
    shapes = {
        spec.name: tuple(NEW if size in step.cache_slots else size for size in spec.shape) for spec in inputs
    }
    updates = [TensorSpec(state.update, "float32", shapes[state.input]) for state in step.state]
    # State other than a cache, such as a recurrent layer's, can advance only one position in a step.
    chunks = (1, min(CHUNK, sequences.length)) if all(state.axis for state in step.state) else (1,)
    axes = [Axis(NEW, chunks, pads=True, is_free=len(chunks) > 1)]
    for axis, slots in sorted(step.cache_slots.items()):
        if distances_name(axis) not in names:
            raise AttnError(
                "the model computes its causal mask from its input, so a stream could not hide the empty "
                "places of its cache. Build the mask from the length alone, or export without --stream."
            )
        axes.append(Axis(axis, _cache_sizes(slots) if axis == CACHE else (slots,), pads=True, is_free=True))
    entries = [Signature(inputs, (*results, *updates), 1, tuple(axes), STEP, tuple(step.state))]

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
