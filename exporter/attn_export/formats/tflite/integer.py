"""The integer layer as a TFLite file."""

from __future__ import annotations

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.tflite.graph import Graph, serialize
from attn_export.quantize.integer_layer import COARSE, Grid, IntegerLayer, attention, integer_bias
from attn_export.quantize.plan import Stored
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Signature


class _Operations:
    def __init__(self, graph: Graph, grids: dict[str, Grid], mask: int | None) -> None:
        self.graph, self.grids, self.mask = graph, grids, mask

    def _grid(self, tensor: int) -> Grid:
        stored = self.graph.subgraph.tensors[tensor].quantization
        return Grid(float(stored.scale[0]), int(stored.zeroPoint[0]))

    def _emit(
        self,
        name: str,
        version: int,
        inputs: list[int],
        shape: list[int],
        grid: Grid,
        options: str = "",
        **fields: Any,
    ) -> int:
        return self.graph.operator(
            name, version, inputs, self.graph.tensor(shape, "int8", *grid), options, **fields
        )

    def _levels(self, levels: Any, grid: Grid) -> int:
        return self.graph.constant(np.asarray(levels, np.int8), scales=grid.scale, zero_point=grid.zero)

    def _reshape(self, x: int, shape: list[int], grid: Grid | None = None) -> int:
        return self._emit(
            "RESHAPE", 1, [x, self.graph.constant(np.array(shape, np.int32))], shape, grid or self._grid(x)
        )

    def linear(self, x: int, kernel: Stored, bias: Array, name: str) -> int:
        weights = self.graph.constant(kernel.values.T, kernel.site, kernel.scales)
        # Always with a bias: without one, tflite-runtime 2.14 segfaults on ARM.
        offsets = self.graph.constant(
            integer_bias(bias, self._grid(x), kernel), scales=self._grid(x).scale * np.asarray(kernel.scales)
        )
        shape = [*self.graph.shape(x)[:-1], len(bias)]
        return self._emit(
            "FULLY_CONNECTED",
            5,
            [x, weights, offsets],
            shape,
            self.grids[name],
            "FullyConnectedOptions",
            keepNumDims=True,
        )

    def rearrange(self, x: int, before: list[int], order: list[int], after: list[int]) -> int:
        inputs = [self._reshape(x, before), self.graph.constant(np.array(order, np.int32))]
        return self._reshape(
            self._emit("TRANSPOSE", 2, inputs, [before[axis] for axis in order], self._grid(x)), after
        )

    def matmul(self, left: int, right: int, name: str) -> int:
        shape = [*self.graph.shape(left)[:-1], self.graph.shape(right)[-1]]
        return self._emit("BATCH_MATMUL", 2, [left, right], shape, self.grids[name], "BatchMatMulOptions")

    def softmax(self, scores: int, fine: Grid) -> tuple[int, int]:
        shape = self.graph.shape(scores)
        wide = self.graph.tensor(shape, "int16", 1 / 65536, -32768)
        self.graph.operator("SOFTMAX", 2, [scores], wide, "SoftmaxOptions", beta=1.0)
        # A second softmax is faster than a second QUANTIZE.
        coarse = self._emit("SOFTMAX", 2, [scores], shape, COARSE, "SoftmaxOptions", beta=1.0)
        return self._emit("QUANTIZE", 1, [wide], shape, fine), coarse

    def above_knee(self, coarse: int, grid: Grid) -> int:
        shape = self.graph.shape(coarse)
        floored = self._emit("MAXIMUM", 2, [coarse, self._levels([grid.zero], COARSE)], shape, COARSE)
        return self._reshape(floored, shape, grid)

    def add(self, left: int, right: int, name: str) -> int:
        return self._emit("ADD", 2, [left, right], self.graph.shape(left), self.grids[name], "AddOptions")

    def fill(self, x: int, keep: Array | list[int], level: int) -> int:
        # Clamping between two bounds is several times faster than SELECT_V2.
        shape, grid = self.graph.shape(x), self._grid(x)
        for name, open_end in (("MINIMUM", 127), ("MAXIMUM", -128)):
            if level == open_end:
                continue
            if isinstance(keep, list):
                assert self.mask is not None
                inputs = [self._levels([level, open_end], grid), self.mask]
                bound = self._reshape(
                    self._emit("GATHER", 2, inputs, self.graph.shape(self.mask), grid, "GatherOptions"), keep
                )
            else:
                bound = self._levels(np.where(keep, open_end, level), grid)
            x = self._emit(name, 2, [x, bound], shape, grid)
        return x


def write(layer: IntegerLayer, signature: Signature) -> bytes:
    subgraph = schema.SubGraphT(tensors=[], operators=[])
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[subgraph], buffers=[schema.BufferT()])
    graph, batch, (length,) = Graph(model, subgraph), signature.batch, signature.lengths
    named = {
        "x": graph.tensor(signature.shape(signature.inputs[0], batch, (length,)), "int8", *layer.grids["x"])
    }
    if signature.mask:
        named["mask"] = graph.tensor([batch, length], "int32")
    output = attention(
        _Operations(graph, layer.grids, named.get("mask")), layer, named["x"], batch, length, "mask" in named
    )
    subgraph.inputs, subgraph.outputs = list(named.values()), [output]
    entries = [schema.TensorMapT(name, tensor) for name, tensor in (*named.items(), ("output", output))]
    for entry in entries:
        subgraph.tensors[entry.tensorIndex].name = entry.name
    model.signatureDefs = [schema.SignatureDefT(entries[:-1], entries[-1:], signature.graph_name((length,)))]
    return serialize(model)
