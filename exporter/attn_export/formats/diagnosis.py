"""When a converter or an interpreter refuses a model, find the layer at fault and say what it met."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.formats.converter import convert
from attn_export.model.original import Tensor, Tensors
from attn_export.model.patches import replaced, walk
from attn_export.model.tracing import LayerError, record
from attn_export.quantize.integer_layer import IntegerLayer
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_runtime.bundle.signature import Signature, TensorSpec
from attn_runtime.errors import AttnError, first_line

_LOCATION = re.compile(r"\S+:\d+:\d+: error: |\[ONNXRuntimeError\] : \d+ : ")


@contextmanager
def naming_the_layer(format: str, survey: Survey, plan: Plan | IntegerLayer) -> Iterator[None]:
    """An error that the model itself does not bring about again passes as it is."""
    try:
        yield
    except LayerError:
        raise
    except AttnError as error:
        cause = None if isinstance(plan, IntegerLayer) else _failure(format, survey, plan)
        if cause is None or isinstance(plan, IntegerLayer):
            raise
        # In the order in which they finish. A model that ends at any later one fails too, as a rule.
        original, inside = (
            survey.original,
            {id(one) for site in survey.sites for one in walk(site.layer).values()},
        )
        recording = record(original.root, original.forward, original.signature, original.signature.graphs[-1])
        paths = [
            path
            for path, uses in recording.uses.items()
            if id(recording.layers[path]) not in inside and _tensors(uses[0].result)
        ]

        def fails(path: str) -> bool:
            return bool(
                _failure(
                    format, _ending_at(survey, recording.layers[path], recording.uses[path][0].result), plan
                )
            )

        first = bisect_left(paths, True, key=fails)
        where = (
            f"layer {paths[first]!r}" if paths[first + 1 :] else "the model's own code, outside its layers"
        )
        raise AttnError(
            f"{where} cannot be exported as {format}: {cause.rstrip('. ')}. "
            "Replace it, move its work outside the model, or try the other format."
        ) from error


def _tensors(result: Any) -> list[Tensor]:
    return [one for one in keras.tree.flatten(result) if tf.is_symbolic_tensor(one) and one.shape.rank]


def _ending_at(survey: Survey, layer: Any, example: Any) -> Survey:
    """The model as far as a layer's first call."""
    original, last = survey.original, _tensors(example)[0]

    def forward(inputs: Tensors) -> Tensors:
        results: list[Any] = []

        def call(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            results.append(own(*args, **kwargs))
            return results[-1]

        with replaced([(layer, partial(call, layer.call))]):
            original.forward(inputs)
        return {"last": _tensors(results[0])[0]}

    output = TensorSpec("last", last.dtype.name, (None,) * last.shape.rank)
    signature = replace(original.signature, outputs=(output,))
    return replace(survey, original=replace(original, forward=forward, signature=signature))


def _failure(format: str, survey: Survey, plan: Plan) -> str | None:
    """Why the model does not convert, load and run, if it does not."""
    try:
        content = convert(format, survey, plan)
        (_run_onnx if format == "onnx" else _run_tflite)(content, survey.original.signature)
    except MemoryError:
        raise
    except Exception as error:  # the interpreters have no error type in common
        return _LOCATION.sub("", first_line(error))
    return None


def _ones(signature: Signature) -> dict[str, Any]:
    lengths = signature.graphs[-1]
    return {
        one.name: np.ones(signature.shape(one, signature.batch, lengths), one.dtype)
        for one in signature.inputs
    }


def _run_onnx(content: bytes, signature: Signature) -> None:
    import onnxruntime

    onnxruntime.InferenceSession(content).run(None, _ones(signature))


def _run_tflite(content: bytes, signature: Signature) -> None:
    from ai_edge_litert.interpreter import Interpreter

    Interpreter(model_content=content).get_signature_runner(signature.graph_name(signature.graphs[-1]))(
        **_ones(signature)
    )
