"""The integer layer as an ONNX file. Inside it tensors are uint8, which has the faster kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from attn_export.formats.onnx.graph import OPSET, Graph, Value, declared, int8_weights, serialize
from attn_export.formats.onnx.reader import QUANTIZATION_KEY
from attn_export.quantize.integer_layer import COARSE, Grid, IntegerLayer, attention, integer_bias
from attn_export.quantize.plan import Stored
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Signature


class _Tensor(NamedTuple):
    value: Value
    grid: Grid


class _Operations:
    def __init__(self, graph: Graph, grids: dict[str, Grid], rows: list[int], mask: Value | None) -> None:
        self.graph, self.grids, self.rows, self.mask = graph, grids, rows, mask

    def _level(self, level: int) -> Value:
        return self.graph.constant(np.uint8(level + 128))

    def _grid(self, grid: Grid) -> list[Value]:
        return [self.graph.constant(np.float32(grid.scale)), self._level(grid.zero)]

    def _operand(self, x: _Tensor) -> list[Value]:
        return [x.value, *self._grid(x.grid)]

    def _emit(self, kind: str, inputs: list[Value], grid: Grid, **attributes: int) -> _Tensor:
        return _Tensor(self.graph.node(kind, *inputs, *self._grid(grid), **attributes), grid)

    def linear(self, x: _Tensor, kernel: Stored, bias: Array, name: str) -> _Tensor:
        flat = x._replace(value=self.graph.reshape(x.value, [-1, len(kernel.values)]))
        offsets = self.graph.constant(integer_bias(bias, x.grid, kernel))
        y = self._emit(
            "com.microsoft.QGemm",
            [*self._operand(flat), *int8_weights(self.graph, kernel), offsets],
            self.grids[name],
        )
        return y._replace(value=self.graph.reshape(y.value, [*self.rows, len(bias)]))

    def rearrange(self, x: _Tensor, before: list[int], order: list[int], after: list[int]) -> _Tensor:
        moved = self.graph.node("Transpose", self.graph.reshape(x.value, before), perm=order)
        return x._replace(value=self.graph.reshape(moved, after))

    def matmul(self, left: _Tensor, right: _Tensor, name: str) -> _Tensor:
        return self._emit("QLinearMatMul", [*self._operand(left), *self._operand(right)], self.grids[name])

    def softmax(self, scores: _Tensor, fine: Grid) -> tuple[_Tensor, _Tensor]:
        kind, operand = "com.microsoft.QLinearSoftmax", self._operand(scores)
        lower, coarse = (self._emit(kind, operand, grid, axis=-1, opset=OPSET) for grid in (fine, COARSE))
        return lower, coarse

    def above_knee(self, coarse: _Tensor, grid: Grid) -> _Tensor:
        return _Tensor(self.graph.node("Clip", coarse.value, self._level(grid.zero)), grid)

    def add(self, left: _Tensor, right: _Tensor, name: str) -> _Tensor:
        return self._emit(
            "com.microsoft.QLinearAdd", [*self._operand(left), *self._operand(right)], self.grids[name]
        )

    def fill(self, x: _Tensor, keep: Array | list[int], level: int) -> _Tensor:
        if isinstance(keep, list):
            kept = self.graph.reshape(self.graph.node("Cast", self.mask, to=TensorProto.BOOL), keep)
        else:
            kept = self.graph.constant(keep)
        return x._replace(value=self.graph.node("Where", kept, x.value, self._level(level)))


def _shifted(graph: Graph, tensor: Value, by: int, to: int) -> Value:
    wide = graph.node("Cast", tensor, to=TensorProto.INT32)
    return graph.node("Cast", graph.node("Add", wide, graph.constant(np.int32(by))), to=to)


def write(layer: IntegerLayer, signature: Signature) -> bytes:
    batch, (length,) = signature.batch, signature.lengths
    inputs, outputs = (
        [
            declared(
                one.name,
                "int8" if one.name in layer.grids else one.dtype,
                signature.shape(one, batch, (length,)),
            )
            for one in side
        ]
        for side in (signature.inputs, signature.outputs)
    )
    graph, mask = Graph(inputs=inputs), inputs[1] if signature.mask else None
    x = _Tensor(_shifted(graph, inputs[0], 128, TensorProto.UINT8), layer.grids["x"])
    operations = _Operations(graph, layer.grids, [batch, length], mask)
    output = attention(operations, layer, x, batch, length, mask is not None)
    graph.set_outputs([_shifted(graph, output.value, -128, TensorProto.INT8)], outputs)
    metadata = {QUANTIZATION_KEY + name: "{!r} {}".format(*layer.grids[name]) for name in ("x", "output")}
    return serialize(graph.graph, metadata)
