"""Forms that onnxruntime refuses, crashes on, gets wrong or runs slowly. See docs/runtimes.md."""

from collections.abc import Iterator

import onnx

from attn_export.formats.model_file import CAUTION, REFUSED, ModelFile, Operator, Trap
from attn_runtime.interpreters.runtimes import ONNXRUNTIME

_ORT = (ONNXRUNTIME,)
_UINT8_BY_INT8 = (
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QAttention",
    "QGemm",
    "QLinearMatMul",
    "DequantizeLinear",
)
_MASK_INPUTS = {"Attention": 3, "MultiHeadAttention": 4, "QAttention": 5}
_ORT_1_16 = {"ir": 9, "ai.onnx": 19}
_ORT_1_32 = {"ir": 14, "ai.onnx": 28}


def find(model: ModelFile) -> Iterator[Trap]:
    yield from _version_traps(model)
    for operator in model.operators():
        yield from _operator_traps(model, operator)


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


def _operator_traps(model: ModelFile, operator: Operator) -> Iterator[Trap]:
    domain, _, kind = operator.kind.rpartition(".")
    one_row = bool(model.inputs) and model.inputs[0].shape[:1] == (1,)
    # onnxruntime has a few operators of its own in the standard domain.
    if not domain and not onnx.defs.has(kind) and "LayerNormalization" not in kind:
        origin = " (tf2onnx makes it of exact GELU)" if kind == "Erfc" else ""
        yield Trap(REFUSED, _ORT, f"{kind} is no ONNX operator{origin}")
    elif kind in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul") and not one_row:
        yield Trap(
            CAUTION, _ORT, "dynamic int8 has one scale for the whole batch, so a loud row disturbs the others"
        )
    elif kind == "MatMulNBits":
        yield Trap(
            CAUTION, _ORT, "MatMulNBits needs release 1.17, and computes in float on Cortex-A53 and A72"
        )
    elif kind == "SkipLayerNormalization":
        yield Trap(
            CAUTION, _ORT, "SkipLayerNormalization loses accuracy on inputs with a large mean before 1.32"
        )
    elif kind == "Attention" and not domain:
        yield Trap(CAUTION, _ORT, "Attention needs release 1.23, which misreads a [1, 1, 1, keys] mask")
    elif kind in _MASK_INPUTS and operator.input(_MASK_INPUTS[kind]):
        yield Trap(
            CAUTION, _ORT, f"{kind} masks by adding -10000, so a fully masked row attends to everything"
        )
    if kind in _UINT8_BY_INT8 and any(value and value.can_saturate for value in operator.inputs):
        cause = (
            "its int8 weights saturate on x86 with AVX2 and no VNNI, unless session.x64quantprecision is 1"
        )
        yield Trap(CAUTION, _ORT, cause)
