"""Forms that a TFLite interpreter refuses, crashes on, gets wrong or runs slowly. See docs/runtimes.md."""

from collections.abc import Iterator

from attn_export.formats.model_file import CAUTION, CRASHES, REFUSED, WRONG, ModelFile, Operator, Trap
from attn_runtime.interpreters.runtimes import FOR_FORMAT, TFLITE_RUNTIME

_OLD, _BOTH = (TFLITE_RUNTIME,), FOR_FORMAT["tflite"]

# The newest version of each builtin operator that tflite-runtime 2.14 loads, found by trying each.
_BY_VERSION = {
    1: """ADD_N ASSIGN_VARIABLE ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS BUCKETIZE CALL_ONCE CEIL COMPLEX_ABS
        CONV_3D CONV_3D_TRANSPOSE COS CUMSUM DENSIFY DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP_SPARSE
        EXPAND_DIMS FLOOR HARD_SWISH HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_LOOKUP
        HASHTABLE_SIZE IF IMAG L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_AND LOGICAL_NOT
        LOGICAL_OR LSH_PROJECTION MATRIX_DIAG MATRIX_SET_DIAG MULTINOMIAL NEG NON_MAX_SUPPRESSION_V4
        NON_MAX_SUPPRESSION_V5 ONE_HOT POW PRELU RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANK READ_VARIABLE
        REAL REDUCE_ALL REDUCE_ANY RELU_0_TO_1 RELU_N1_TO_1 RESHAPE REVERSE_SEQUENCE RFFT2D RIGHT_SHIFT
        ROUND SCATTER_ND SEGMENT_SUM SHAPE SIN SKIP_GRAM SQRT SQUARE UNIQUE UNSORTED_SEGMENT_MAX
        UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM VAR_HANDLE WHILE ZEROS_LIKE""",
    2: """DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD GELU GREATER L2_NORMALIZATION LEAKY_RELU LESS_EQUAL
        LOG_SOFTMAX RANGE REDUCE_PROD RSQRT SELECT_V2 SIGN SPACE_TO_DEPTH SPLIT_V SQUARED_DIFFERENCE
        SQUEEZE SUM WHERE""",
    3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN BROADCAST_TO
        EMBEDDING_LOOKUP FLOOR_DIV GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD NOT_EQUAL
        QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 REVERSE_V2 RNN SOFTMAX SPARSE_TO_DENSE TANH TILE TOPK_V2
        UNIDIRECTIONAL_SEQUENCE_RNN""",
    4: """BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION EQUAL FILL GATHER_ND LSTM MAXIMUM MINIMUM PACK PAD
        PADV2 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT SPACE_TO_BATCH_ND SPLIT SVDF TRANSPOSE_CONV
        UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK""",
    5: "ABS ADD CAST DEQUANTIZE SUB",
    6: "GATHER SLICE TRANSPOSE",
    7: "CONV_2D DEPTHWISE_CONV_2D MUL",
    8: "STRIDED_SLICE",
    10: "FULLY_CONNECTED",
}
NEWEST_ON_2_14 = {name: version for version, names in _BY_VERSION.items() for name in names.split()}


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
    elif kind == "QUANTIZE" and operator.types == "int8 -> int16":
        yield Trap(REFUSED, _OLD, "QUANTIZE cannot widen int8 to int16")
    elif kind == "SLICE" and first and len(first.shape) > 5:
        yield Trap(REFUSED, _OLD, f"SLICE has {len(first.shape)} axes, and the limit is 5")
    elif kind == "EMBEDDING_LOOKUP" and per_channel:
        yield Trap(WRONG, _OLD, "EMBEDDING_LOOKUP with a scale per row loads and returns wrong values")
    if kind != "QUANTIZE" and first and first.dtype == "int16" and first.scales and not first.is_constant:
        yield Trap(WRONG, _OLD, "a model that computes in int16 can load and return noise")
    if kind == "SOFTMAX" and operator.outputs[0].dtype == "int8":
        yield Trap(
            CAUTION, _BOTH, "int8 SOFTMAX has a step of 1/256, which erases attention spread over many keys"
        )
    if kind == "BATCH_MATMUL" and second and second.dtype == "int8" and second.zero_point:
        yield Trap(
            CAUTION, _BOTH, "int8 BATCH_MATMUL with a zero point leaves XNNPACK and can be slower than float"
        )
