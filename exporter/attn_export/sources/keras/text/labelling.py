"""Decide how `classify` reads a text model's output."""

from __future__ import annotations

from dataclasses import replace

from attn_export.model.original import Original
from attn_export.model.tracing import origin, record
from attn_runtime.bundle.task import Classification


def as_classifier(original: Original) -> Original:
    """One row of numbers for each text is read as scores, or as logits if no activation bounds it."""
    signature = original.signature
    output, *others = signature.outputs
    width = output.shape[-1]
    if others or len(output.shape) != 2 or output.dtype != "float32" or not isinstance(width, int):
        return original
    recording = record(original.root, original.forward, signature, signature.graphs[-1])
    activation = origin(recording.outputs[output.name]).type
    scoring = "none" if activation in ("Sigmoid", "Softmax") or width == 1 else "softmax"
    labels = 2 if (activation, width) == ("Sigmoid", 1) else width  # one chance decides between two labels
    return replace(
        original, task=Classification(output.name, tuple(map(str, range(labels))), scoring=scoring)
    )
