"""When a converter or an interpreter refuses a model, find the layer at fault and say what it met."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.formats.converter import convert
from attn_export.integer.graph import IntegerPlan
from attn_export.model.original import Tensor, Tensors
from attn_export.model.patches import recorded_calls, walk
from attn_export.model.tracing import LayerError, record
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_runtime.bundle.signature import Signature, TensorSpec
from attn_runtime.errors import AttnError, first_line

_LOCATION = re.compile(r"\S+:\d+:\d+: error: |\[ONNXRuntimeError\] : \d+ : ")


@contextmanager
def naming_the_layer(format: str, survey: Survey, plan: Plan | IntegerPlan) -> Iterator[None]:
    """Add the layer at fault to an error. If a second try at the file works, the error stays as it is."""
    try:
        yield
    except LayerError:
        raise
    except AttnError as error:
        if (
            isinstance(plan, IntegerPlan) or survey.original.signature.only_streams
        ):  # which has no whole graph
            raise
        if (cause := _failure(format, survey, plan)) is None:
            raise
        raise AttnError(
            f"{_culprit(format, survey, plan)} cannot be exported as {format}: {cause.rstrip('. ')}. "
            "Replace it, move its work outside the model, or try the other format."
        ) from error


def _culprit(format: str, survey: Survey, plan: Plan) -> str:
    """Bisect the layers in the order in which they finish: a model that ends after the culprit fails too."""
    recording = record(survey.original.root, survey.original.forward, survey.original.signature)
    in_sites = {id(layer) for site in survey.sites for layer in walk(site.layer).values()}
    ends = [(path, recording.layers[path], _tensors(uses[0].result)) for path, uses in recording.uses.items()]
    ends = [(path, layer, results) for path, layer, results in ends if results and id(layer) not in in_sites]
    first = bisect_left(
        ends, True, key=lambda end: bool(_failure(format, _ending_at(survey, *end[1:]), plan))
    )
    return f"layer {ends[first][0]!r}" if ends[first + 1 :] else "the model's own code, outside its layers"


def _tensors(result: Any) -> list[Tensor]:
    return [one for one in keras.tree.flatten(result) if tf.is_symbolic_tensor(one) and one.shape.rank]


def _ending_at(survey: Survey, layer: Any, results: list[Tensor]) -> Survey:
    """The model as far as a layer's first call."""
    original, last = survey.original, results[0]

    def forward(inputs: Tensors) -> Tensors:
        with recorded_calls({"last": layer}) as calls:
            original.forward(inputs)
        return {name: _tensors(result)[0] for name, _, result in calls[:1]}

    output = TensorSpec("last", last.dtype.name, (None,) * last.shape.rank)
    signature = replace(original.signature, outputs=(output,))
    return replace(survey, original=replace(original, forward=forward, signature=signature))


def _failure(format: str, survey: Survey, plan: Plan) -> str | None:
    """Why the model does not convert, load and run, if it does not."""
    try:
        _run(format, convert(format, survey, plan), survey.original.signature)
    except MemoryError:
        raise
    except Exception as error:  # the interpreters have no error type in common
        return _LOCATION.sub("", first_line(error))
    return None


def _run(format: str, content: bytes, signature: Signature) -> None:
    lengths, batch = signature.graphs[-1], signature.batch
    ones = {
        spec.name: np.ones(signature.shape(spec, batch, lengths), spec.dtype) for spec in signature.inputs
    }
    if format == "onnx":
        import onnxruntime

        onnxruntime.InferenceSession(content).run(None, ones)
    else:
        from ai_edge_litert.interpreter import Interpreter

        Interpreter(model_content=content).get_signature_runner(signature.graph_name(lengths))(**ones)
