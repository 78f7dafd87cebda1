"""Whether TFLite Micro runs a file, and in how large an arena."""

import tempfile
from pathlib import Path

from attn_export.formats.memory import peak_live_bytes
from attn_export.formats.model_file import ModelFile, Operator
from attn_runtime.device import child
from attn_runtime.errors import AttnError

# The methods of its MicroMutableOpResolver, each after "Add".
_METHODS = """Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs
    BroadcastTo CallOnce Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div
    DynamicUpdateSlice Elu EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected
    Gather GatherNd Greater GreaterEqual HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log
    LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg
    NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceAll ReduceMax ReduceMin Relu Relu6 Reshape
    ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd
    SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose
    TransposeConv UnidirectionalSequenceLSTM Unpack VarHandle While ZerosLike"""
_BY_LETTERS = {name.upper(): f"Add{name}" for name in _METHODS.split()}
_WITH_WEIGHTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL")
# For an estimate that is never too small: bytes for the interpreter, each operator, and each weight's scale.
_BASE, _AN_OPERATOR, _A_SCALE, _A_TABLE, _SLACK = 2048, 200, 8, 1100, 1.25


def resolver_method(kind: str) -> str | None:
    return _BY_LETTERS.get(kind.replace("_", ""))


def _obstacle(operator: Operator) -> str | None:
    first, second = operator.input(0), operator.input(1)
    if not resolver_method(operator.kind):
        return f"it has no {operator.kind}"
    if operator.kind in _WITH_WEIGHTS and first and second and first.dtype == "float32" != second.dtype:
        return f"it has no {operator.kind} of float values and {second.dtype} weights"
    if operator.kind == "DEQUANTIZE" and first and first.dtype == "float16":
        return "it has no float16"
    return None


def obstacles(model: ModelFile) -> list[str]:
    found = list(dict.fromkeys(filter(None, map(_obstacle, model.operators()))))
    return [*found, "it runs only a file's first signature"] if model.signatures[1:] else found


def estimated_arena(model: ModelFile) -> int:
    kept = _BASE
    for operator in model.operators():
        first, kept = operator.input(0), kept + _AN_OPERATOR
        if operator.kind in _WITH_WEIGHTS and operator.outputs[0].shape:
            kept += _A_SCALE * (operator.outputs[0].shape[-1] or 1)
        if operator.kind == "SOFTMAX" and first and first.dtype == "int16":
            kept += 2 * _A_TABLE
    return kept + int(_SLACK * max(map(peak_live_bytes, model.graphs)))


def measured_arena(content: bytes, estimate: int) -> int:
    """Raises AttnError with TFLite Micro's own words if it does not run the file."""
    with tempfile.TemporaryDirectory(prefix="attn-export-") as folder:
        (file := Path(folder, "model.tflite")).write_bytes(content)
        process = child.run_module(f"{__package__}.arena_search", str(file), str(estimate))
    if process.returncode:
        said = [line for line in process.stderr.splitlines() if "failed" in line or "not " in line]
        raise AttnError(said[0].strip() if said else child.cause_of_death(process))
    return int(process.stdout.split()[-1])
