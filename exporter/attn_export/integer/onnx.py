"""The integer layer as an ONNX file. Inside it tensors are uint8, which has the faster kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from attn_export.formats.onnx_graph import OPSET, Graph, int8_weights, serialize, value_info
from attn_export.inspection.onnx_file import QUANTIZATION_KEY
from attn_export.integer.attention import (
    COARSE,
    Grid,
    IntegerLayer,
    attention,
    integer_bias,
)
from attn_export.quantize.projection import Stored
from attn_runtime.arrays import Array
from attn_runtime.manifest import Signature


class _Tensor(NamedTuple):
    name: str
    grid: Grid


class _Operations:
    def __init__(self, graph: Graph, grids: dict[str, Grid], rows: list[int]) -> None:
        self.graph, self.grids, self.rows = graph, grids, rows

    def _level(self, level: int) -> str:
        return self.graph.constant(np.uint8(level + 128))

    def _grid(self, grid: Grid) -> list[str]:
        return [self.graph.constant(np.float32(grid.scale)), self._level(grid.zero)]

    def _operand(self, x: _Tensor) -> list[str]:
        return [x.name, *self._grid(x.grid)]

    def _emit(self, kind: str, inputs: list[str], grid: Grid, **attributes: int) -> _Tensor:
        return _Tensor(self.graph.node(kind, *inputs, *self._grid(grid), **attributes), grid)

    def linear(self, x: _Tensor, kernel: Stored, bias: Array, name: str) -> _Tensor:
        flat = x._replace(name=self.graph.reshape(x.name, [-1, len(kernel.values)]))
        offsets = self.graph.constant(integer_bias(bias, x.grid, kernel))
        y = self._emit(
            "com.microsoft.QGemm",
            [*self._operand(flat), *int8_weights(self.graph, kernel), offsets],
            self.grids[name],
        )
        return y._replace(name=self.graph.reshape(y.name, [*self.rows, len(bias)]))

    def rearrange(self, x: _Tensor, before: list[int], order: list[int], after: list[int]) -> _Tensor:
        moved = self.graph.node("Transpose", self.graph.reshape(x.name, before), perm=order)
        return x._replace(name=self.graph.reshape(moved, after))

    def matmul(self, left: _Tensor, right: _Tensor, name: str) -> _Tensor:
        return self._emit("QLinearMatMul", [*self._operand(left), *self._operand(right)], self.grids[name])

    def softmax(self, scores: _Tensor, fine: Grid) -> tuple[_Tensor, _Tensor]:
        kind, operand = "com.microsoft.QLinearSoftmax", self._operand(scores)
        lower, coarse = (self._emit(kind, operand, grid, axis=-1, opset=OPSET) for grid in (fine, COARSE))
        return lower, coarse

    def above_knee(self, coarse: _Tensor, grid: Grid) -> _Tensor:
        return _Tensor(self.graph.node("Clip", coarse.name, self._level(grid.zero)), grid)

    def add(self, left: _Tensor, right: _Tensor, name: str) -> _Tensor:
        return self._emit(
            "com.microsoft.QLinearAdd", [*self._operand(left), *self._operand(right)], self.grids[name]
        )

    def fill(self, x: _Tensor, keep: Array | list[int], level: int) -> _Tensor:
        if isinstance(keep, list):
            kept = self.graph.reshape(self.graph.node("Cast", "mask", to=TensorProto.BOOL), keep)
        else:
            kept = self.graph.constant(keep)
        return x._replace(name=self.graph.node("Where", kept, x.name, self._level(level)))


def _shifted(graph: Graph, tensor: str, by: int, to: int) -> str:
    wide = graph.node("Cast", tensor, to=TensorProto.INT32)
    return graph.node("Cast", graph.node("Add", wide, graph.constant(np.int32(by))), to=to)


def write(layer: IntegerLayer, signature: Signature) -> bytes:
    graph, batch, (length,) = Graph("%", {}), signature.batch, signature.lengths
    x = _Tensor(_shifted(graph, "x", 128, TensorProto.UINT8), layer.grids["x"])
    output = attention(
        _Operations(graph, layer.grids, [batch, length]), layer, x, batch, length, bool(signature.mask)
    )
    graph.name_as(_shifted(graph, output.name, -128, TensorProto.INT8), "output")
    inputs, outputs = (
        [
            value_info(
                spec.name, "int8" if spec.name in layer.grids else spec.dtype, spec.sized(batch, length)
            )
            for spec in side
        ]
        for side in (signature.inputs, signature.outputs)
    )
    metadata = {QUANTIZATION_KEY + name: "{!r} {}".format(*layer.grids[name]) for name in ("x", "output")}
    return serialize(graph, inputs, outputs, metadata=metadata)
