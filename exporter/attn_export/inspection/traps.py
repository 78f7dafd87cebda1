"""Forms that some interpreter refuses, crashes on, gets wrong or runs slowly. docs/runtimes.md lists them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from attn_export.inspection.model_file import ModelFile, Operator
from attn_export.inspection.tflite_versions import NEWEST_ON_2_14
from attn_runtime.runtimes import FOR_FORMAT, ONNXRUNTIME, TFLITE_RUNTIME

REFUSED, CRASHES, WRONG, CAUTION = "does not load", "crashes", "wrong output", "caution"
_OLD, _BOTH, _ORT = (TFLITE_RUNTIME,), FOR_FORMAT["tflite"], (ONNXRUNTIME,)
_UINT8_BY_INT8 = (
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QAttention",
    "QGemm",
    "QLinearMatMul",
    "DequantizeLinear",
)
_ORT_1_16 = {"ir": 9, "ai.onnx": 19}
_ORT_1_32 = {"ir": 14, "ai.onnx": 28}


@dataclass(frozen=True)
class Trap:
    effect: str
    runtimes: tuple[str, ...]
    cause: str


def traps_in(model: ModelFile) -> list[Trap]:
    if model.format == "tflite":
        found = [trap for operator in model.operators() for trap in _tflite_traps(operator)]
        if not model.signatures:
            found.append(
                Trap(
                    CAUTION, _BOTH, "there is no signature, and the converter may have reordered the outputs"
                )
            )
    else:
        found = [
            *_version_traps(model),
            *(trap for one in model.operators() for trap in _onnx_traps(model, one)),
        ]
    return sorted(dict.fromkeys(found), key=lambda trap: trap.effect == CAUTION)


def runtimes_for(model: ModelFile) -> tuple[str, ...]:
    """The interpreters with no known reason to fail on this file."""
    broken = {runtime for trap in traps_in(model) if trap.effect != CAUTION for runtime in trap.runtimes}
    return tuple(runtime for runtime in FOR_FORMAT[model.format] if runtime not in broken)


def _tflite_traps(operator: Operator) -> Iterator[Trap]:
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


def _version_traps(model: ModelFile) -> Iterator[Trap]:
    for key, title in (("ir", "IR version"), ("ai.onnx", "opset")):
        version = model.versions.get(key, 0)
        if version > _ORT_1_32[key]:
            yield Trap(
                REFUSED, _ORT, f"{title} {version} is too new: release 1.32 reads up to {_ORT_1_32[key]}"
            )
        elif version > _ORT_1_16[key]:
            yield Trap(
                CAUTION, _ORT, f"{title} {version} needs a recent release: 1.16 reads up to {_ORT_1_16[key]}"
            )


def _onnx_traps(model: ModelFile, operator: Operator) -> Iterator[Trap]:
    import onnx

    domain, _, kind = operator.kind.rpartition(".")
    one_row = bool(model.inputs) and model.inputs[0].shape[:1] == (1,)
    # onnxruntime has a few operators of its own in the standard domain.
    if not domain and not onnx.defs.has(kind) and "LayerNormalization" not in kind:
        yield Trap(
            REFUSED,
            _ORT,
            f"{kind} is no ONNX operator" + " (tf2onnx makes it of exact GELU)" * (kind == "Erfc"),
        )
    elif kind in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul") and not one_row:
        yield Trap(
            CAUTION, _ORT, "dynamic int8 has one scale for the whole batch, so a loud row disturbs the others"
        )
    elif kind == "MatMulNBits":
        yield Trap(CAUTION, _ORT, "MatMulNBits computes in float on Cortex-A53 and A72")
    elif kind == "SkipLayerNormalization":
        yield Trap(
            CAUTION, _ORT, "SkipLayerNormalization loses accuracy on inputs with a large mean before 1.32"
        )
    elif kind == "Attention" and not domain:
        yield Trap(CAUTION, _ORT, "Attention needs release 1.23, which misreads a [1, 1, 1, keys] mask")
    elif operator.input(
        {"Attention": 3, "MultiHeadAttention": 4, "QAttention": 5}.get(kind, len(operator.inputs))
    ):
        yield Trap(
            CAUTION, _ORT, f"{kind} masks by adding -10000, so a fully masked row attends to everything"
        )
    if kind in _UINT8_BY_INT8 and any(value and value.can_saturate for value in operator.inputs):
        cause = (
            "its int8 weights saturate on x86 with AVX2 and no VNNI, unless session.x64quantprecision is 1"
        )
        yield Trap(CAUTION, _ORT, cause)
