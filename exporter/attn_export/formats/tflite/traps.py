"""Forms that a TFLite interpreter refuses, crashes on, gets wrong or runs slowly. See docs/runtimes.md."""

from __future__ import annotations

from collections.abc import Iterator

from attn_export.formats.model_file import CAUTION, CRASHES, REFUSED, WRONG, ModelFile, Operator, Trap
from attn_export.formats.tflite.versions import NEWEST_ON_2_14
from attn_runtime.interpreters.runtimes import FOR_FORMAT, TFLITE_RUNTIME

_OLD, _BOTH = (TFLITE_RUNTIME,), FOR_FORMAT["tflite"]


def find(model: ModelFile) -> Iterator[Trap]:
    for operator in model.operators():
        yield from _operator_traps(operator)
    if not model.signatures:
        yield Trap(CAUTION, _BOTH, "there is no signature, and the converter may have reordered the outputs")


def _operator_traps(operator: Operator) -> Iterator[Trap]:
    kind, first, second = operator.kind, operator.input(0), operator.input(1)
    newest = NEWEST_ON_2_14.get(kind)
    per_channel = second is not None and len(second.scales) > 1
    if kind.startswith("custom:Flex"):
        yield Trap(REFUSED, _BOTH, f"{kind[7:]} is a Flex operator, which needs all of TensorFlow")
    elif kind.startswith("custom:"):
        if kind != "custom:TFLite_Detection_PostProcess":
            yield Trap(REFUSED, _BOTH, f"{kind[7:]} is a custom operator, which stock interpreters lack")
    elif newest is None:
        yield Trap(REFUSED, _OLD, f"{kind} does not exist in version 2.14")
    elif operator.version > newest:
        yield Trap(REFUSED, _OLD, f"{kind} has version {operator.version}, and the limit is {newest}")
    elif kind == "FULLY_CONNECTED" and first and per_channel:
        if second and second.dtype == "int4":
            yield Trap(
                WRONG, _OLD, "int4 FULLY_CONNECTED with per-channel scales is right for some shapes only"
            )
        elif first.dtype == "float32":
            yield Trap(
                WRONG, _OLD, "dynamic int8 FULLY_CONNECTED with per-channel scales loads and returns noise"
            )
        elif operator.input(2) is None:
            yield Trap(
                CRASHES, _OLD, "int8 FULLY_CONNECTED with per-channel scales and no bias segfaults on ARM"
            )
    elif kind == "EMBEDDING_LOOKUP" and per_channel:
        yield Trap(WRONG, _OLD, "EMBEDDING_LOOKUP with a scale per row loads and returns wrong values")
    if kind == "SOFTMAX" and operator.outputs[0].dtype == "int8":
        yield Trap(
            CAUTION, _BOTH, "int8 SOFTMAX has a step of 1/256, which erases attention spread over many keys"
        )
    if kind == "BATCH_MATMUL" and second and second.dtype == "int8" and second.zero_point:
        yield Trap(
            CAUTION, _BOTH, "int8 BATCH_MATMUL with a zero point leaves XNNPACK and can be slower than float"
        )
