"""Show that a model's answer for a shorter sequence is made as the step makes it."""

from dataclasses import replace

from attn_export.data.cases import any_length
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_export.streaming.full_graph import FullGraph
from attn_export.streaming.graphs import Trace
from attn_export.streaming.sequences import Sequences
from attn_export.streaming.values import CannotStream, Chunk
from attn_runtime.errors import AttnError


def require_same_pace(survey: Survey, plan: Plan, sequences: Sequences, trace: Trace, readings: int) -> None:
    """At one length, x[:, :96] and x[:, :-4] are the same operation. A trace at another tells them apart."""
    original, graph = survey.original, trace.step.graph
    inputs = tuple(
        replace(spec, shape=(spec.shape[0], readings, *spec.shape[2:])) if spec in sequences.inputs else spec
        for spec in original.signature.inputs
    )
    survey = replace(survey, original=replace(original, signature=replace(original.signature, inputs=inputs)))
    try:
        with any_length(original):
            shorter = FullGraph(
                survey, plan, Dialect(), [spec.name for spec in sequences.inputs], graph.outputs
            )
    except AttnError:  # the gate still compares the answers halfway
        return
    for own, other in zip(graph.streamed, shorter.streamed, strict=False):
        chunk = trace.values.get(own.outputs[0].ref())
        if own.type != other.type:
            return
        if not isinstance(chunk, Chunk) or chunk.clock not in trace.step.summarised:
            continue
        if chunk.shape[chunk.axis] == chunk.clock.length and len(other.outputs[0].shape) == len(chunk.shape):
            found, expected = other.outputs[0].shape[chunk.axis], chunk.clock.pace.count(readings)
            if found != expected:
                reason = f"it takes positions by their fixed place: {found} from {readings}, not {expected}"
                raise graph.refusal(own, CannotStream(reason))
