"""Write planned operations with onnxruntime's fused kernels."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import TensorProto

from attn_export.formats.onnx.graph import Graph, Value, int8_weights
from attn_export.formats.stand_ins import StandInDialect, group_scales, pack_nibbles, packed_columns
from attn_export.model import scores
from attn_export.model.original import Tensor
from attn_export.quantize.plan import Norm, Projection
from attn_export.sites.dialect import Operand

INT4_BLOCK, INT4_ZERO = 128, 8
MAX_FUSED_MASKED_ROWS = 4  # each masked row is a call of its own


class OnnxDialect(StandInDialect):
    native = frozenset(("Acos", "Asin", "Atan", "AvgPool3D", "Erf", "MaxPool3D", "Softplus", "Tan"))
    native |= {"Pack", "Pad", "PadV2", "Slice", "StridedSlice", "Transpose"}

    int4_zero = INT4_ZERO
    _selections = 0  # between two, a graph has one free number of tokens

    def select_tokens(self, x: Tensor, places: Tensor, axis: int) -> Tensor:
        self._selections += 1
        return super().select_tokens(x, places, axis)

    def with_shape(self, x: Tensor, shape: Any) -> Tensor:
        return tf.ensure_shape(x, shape)  # tf2onnx drops this, where a reshape would cost time

    def multiply(self, x: Tensor, projection: Projection) -> Tensor:
        weights, selection = projection.weights, self._selections

        def emit(graph: Graph, source: Value) -> Value:
            if weights.scales is None:
                kernel = graph.constant(weights.values, weights.site)
                if weights.values.dtype != np.float32:
                    kernel = graph.node("Cast", kernel, to=TensorProto.FLOAT)  # folded when the model loads
                y = graph.node("MatMul", source, kernel)
            elif weights.bits == 4:
                y = _int4_product(graph, source, projection)
            else:
                return _int8_product(graph, source, x.shape, projection, selection)
            return graph.node("Add", y, graph.constant(projection.bias)) if projection.bias.any() else y

        return self.stand_in(emit, [x], [*x.shape[:-1], weights.values.shape[1]])

    def attend(
        self, operands: Sequence[Operand], layout: scores.HeadLayout, mask: scores.Mask, whole: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        if not layout.is_plain:
            return super().attend(operands, layout, mask, whole)
        # Here three products over one quantized input are faster than one product and a split.
        heads, parts = layout.heads, []
        for operand in operands:
            x = self.condition(operand.x, operand.projection, operand.keep)
            edges = pairwise(accumulate(operand.widths, initial=0))
            parts += [self.multiply(x, operand.projection.columns(slice(*edge))) for edge in edges]
        query, key, value = (scores.split_heads(part, heads) for part in parts)
        too_many_rows = mask.keys is not None and query.shape[0] > MAX_FUSED_MASKED_ROWS
        if whole or mask.causal or mask.pairs is not None or mask.bias is not None or too_many_rows:
            return *scores.attend(query, key, value, mask, whole), value
        if mask.keys is None:
            return self._fused_attention(parts, heads), None, value
        if query.shape[0] == 1:
            return self._fused_attention([*parts, mask.keys], heads), None, value
        rows = [[tensor[row : row + 1] for tensor in (*parts, mask.keys)] for row in range(query.shape[0])]
        return tf.concat([self._fused_attention(row, heads) for row in rows], 0), None, value

    def _fused_attention(self, inputs: Sequence[Tensor], heads: int) -> Tensor:
        """Q, K and V, and perhaps the key mask of a single row."""

        def emit(graph: Graph, query: Value, key: Value, value: Value, keep: Value | None = None) -> Value:
            mask = []
            if keep and inputs[1].shape[1] is None:  # the runtime sends no padding, and short inputs gain
                mask = [None, graph.node("Cast", keep, to=TensorProto.INT32)]
            elif keep:
                # A mask would take the kernel off its tiled path, so padded keys are dropped instead.
                # A row with no real key keeps them all.
                kept = graph.node("Equal", keep, graph.node("ReduceMax", keep))
                indices = graph.reshape(graph.node("NonZero", graph.reshape(kept, [-1])), [-1])
                key, value = (graph.node("Gather", tensor, indices, axis=1) for tensor in (key, value))
            return graph.node(
                "com.microsoft.MultiHeadAttention", query, key, value, *mask, num_heads=heads, scale=1.0
            )

        return self.stand_in(emit, inputs, [*inputs[0].shape[:2], inputs[2].shape[2]])

    def look_up_columns(self, ids: Tensor, projection: Projection) -> Tensor:
        weights, rank = projection.weights, len(ids.shape)
        if weights.group:
            return self.look_up(ids, weights)

        def emit(graph: Graph, indices: Value) -> Value:
            values, scales, zeros = (
                (graph.constant(weights.values, weights.site), None, None)
                if weights.scales is None
                else int8_weights(graph, weights)
            )
            columns = graph.node("Cast", graph.node("Gather", values, indices, axis=1), to=TensorProto.FLOAT)
            if scales and zeros:
                offsets = graph.node("Cast", graph.node("Gather", zeros, indices), to=TensorProto.FLOAT)
                columns = graph.node(
                    "Mul", graph.node("Sub", columns, offsets), graph.node("Gather", scales, indices)
                )
            return graph.node("Transpose", columns, perm=[*range(1, rank + 1), 0])

        return self.stand_in(emit, [ids], [*ids.shape, len(weights.values)])

    def normalize(self, x: Tensor, norm: Norm, epsilon: float) -> Tensor:
        if not (norm.is_rough and norm.centres):
            return super().normalize(x, norm, epsilon)

        def emit(graph: Graph, source: Value) -> Value:
            maker = source.producer()
            if maker and maker.op_type == "Add":  # onnxruntime would fuse these two into a slower kernel
                maker.op_type = "Sum"
            scale, offset = graph.constant(norm.gamma), graph.constant(norm.beta)
            return graph.node("LayerNormalization", source, scale, offset, axis=-1, epsilon=float(epsilon))

        return self.stand_in(emit, [x], x.shape)

    def gelu(self, x: Tensor, is_tanh: bool, exact: bool) -> Tensor:
        kind = "com.microsoft.Gelu" if exact and not is_tanh else "com.microsoft.FastGelu"
        return self.stand_in(lambda graph, source: graph.node(kind, source), [x], x.shape)


def _int8_product(
    graph: Graph, x: Value, shape: Sequence[int | None], projection: Projection, selection: int
) -> Value:
    kernel, scales, kernel_zero = int8_weights(graph, projection.weights)
    kind, bias = (
        "com.microsoft.MatMulIntegerToFloat",
        graph.constant(projection.bias) if projection.bias.any() else None,
    )
    if projection.one_scale or all(size == 1 for size in shape[:-1]):
        values, step, zero = graph.multiple(3, "DynamicQuantizeLinear", x)
        return graph.node(kind, values, kernel, step, scales, zero, kernel_zero, *filter(None, [bias]))
    values, step, zero = _quantize_tokens(graph, x, shape, selection)
    # With a scale for each token, the kernel would multiply its own bias by that scale too.
    y = graph.node(kind, values, kernel, step, scales, zero, kernel_zero)
    return graph.node("Add", y, bias) if bias else y


def _quantize_tokens(graph: Graph, x: Value, shape: Sequence[int | None], selection: int) -> list[Value]:
    """uint8 values, a scale per token and the zero point. DynamicQuantizeLinear would couple all tokens."""
    peak = graph.node("ReduceMax", graph.node("Abs", x), axes=[-1])
    # A token of zeros gets arbitrary integers, and its product is multiplied by its step of 0.
    step = graph.node("Mul", peak, graph.constant(np.float32(1 / 127)))
    steps, zero = graph.reshape(step, [-1]), graph.constant(np.uint8(128))
    sizes = [size or 0 for size in shape[:-1]]
    # The first product counts the free number of tokens for all of its shape.
    counted = graph.graph.meta.setdefault(f"steps {sizes} {selection}", steps)
    count = graph.constant([math.prod(sizes)]) if all(sizes) else graph.node("Shape", counted)
    zeros = graph.node("Expand", zero, count)
    if len(shape) == 3 and shape[0] == 1:
        return [graph.node("QuantizeLinear", x, steps, zeros, axis=1), step, zero]
    flat = graph.node("QuantizeLinear", graph.reshape(x, [-1, shape[-1]]), steps, zeros, axis=0)
    return [graph.reshape(flat, shape), step, zero]


def _int4_product(graph: Graph, x: Value, projection: Projection) -> Value:
    weights = projection.weights
    inputs, outputs = weights.values.shape
    if weights.group:  # the Cast and the Tile are folded when the model loads
        packed, size = packed_columns(weights, INT4_ZERO), weights.group
        scales = graph.node("Cast", graph.constant(group_scales(weights)), to=TensorProto.FLOAT)
    else:  # the operator wants whole groups all the same
        size, column = INT4_BLOCK, graph.constant(np.reshape(np.asarray(weights.scales), (-1, 1)))
        packed = pack_nibbles(np.pad(weights.values.T, ((0, 0), (0, -inputs % size))) + INT4_ZERO)
        packed = packed.reshape(outputs, -1, size // 2)
        scales = graph.node("Tile", column, graph.constant(np.array([1, -(-inputs // size)])))
    kernel, scales = graph.constant(packed, weights.site), graph.reshape(scales, [-1])
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": size}
    return graph.node("com.microsoft.MatMulNBits", x, kernel, scales, accuracy_level=4, **sizes)
