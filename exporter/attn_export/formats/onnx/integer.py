"""An integer-only graph as an ONNX file in QDQ form, which runtimes turn into integer kernels.

Inside it 8-bit tensors are uint8, which has the faster kernels in onnxruntime.
"""

from typing import Any

import numpy as np
from onnx import TensorProto

from attn_export.formats.onnx.graph import MICROSOFT, Graph, Value, declared, int8_weights, serialize
from attn_export.formats.onnx.reader import QUANTIZATION_KEY
from attn_export.integer.graph import MOVES, Grid, IntegerGraph, Node
from attn_export.quantize.plan import Stored
from attn_runtime.bundle.signature import Signature

_PLAIN = {"add": "Add", "sub": "Sub", "mul": "Mul", "masked": "Mul", "sigmoid": "Sigmoid", "tanh": "Tanh"}
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._softmaxes: dict[Node, Value] = {}  # in float

    def _integers(self, values: Any, grid: Grid, site: str | None = None) -> Value:
        integers = grid.integers(values)
        return self.graph.constant(integers.view(np.uint8) ^ 128 if grid.bits == 8 else integers, site)

    def convert(self, kind: str, x: Value, grid: Grid) -> Value:
        """Opset 17 has these two operators for 8 bits only."""
        zero = self._integers(np.zeros(()), grid)
        name = f"{MICROSOFT}.{kind}" if grid.bits == 16 else kind
        return self.graph.node(name, x, self.graph.constant(np.float32(grid.scale)), zero)

    def _quantized(self, node: Node, y: Value) -> Value:
        low, high = node.grid.span
        if node.ceiling is not None and (low < 0 or high > node.ceiling):  # else the grid's own ends do it
            y = self.graph.node(
                "Clip", y, *(self.graph.constant(np.float32(end)) for end in (0, min(node.ceiling, high)))
            )
        return self.convert("QuantizeLinear", y, node.grid)

    def _list(self, values: Any) -> Value:
        return self.graph.constant(np.array(values, np.int64))

    def _weights(self, node: Node) -> list[Value]:
        graph, scales = self.graph, np.broadcast_to(node.scales, node.shape[-1])
        kernel = np.rint(node.values / scales).astype(np.int8)
        if node.kind == "linear" and node.grid.bits == 8:
            stored, axis = int8_weights(graph, Stored(node.layer, kernel, scales.copy())), 1
        elif node.kind == "linear":  # transposed, or onnxruntime would round its 16-bit input to 8 bits
            stored, axis = [graph.constant(kernel.T.copy(), node.layer), graph.constant(scales.copy())], 0
        else:  # as uint8, which cannot saturate
            kernel = (
                kernel.reshape(*node.option.size, -1, len(scales)).transpose(3, 2, 0, 1).view(np.uint8) ^ 128
            )
            zeros = np.full(len(scales), 128, np.uint8)
            stored, axis = (
                [graph.constant(kernel, node.layer), graph.constant(scales.copy()), graph.constant(zeros)],
                0,
            )
        steps = np.float32(node.inputs[0].grid.scale) * scales
        bias = graph.constant(np.rint(node.bias / steps).astype(np.int32)), graph.constant(steps)
        return [
            graph.node("DequantizeLinear", *stored, axis=axis),
            graph.node("DequantizeLinear", *bias, axis=0),
        ]

    def _windowed(self, node: Node, x: Value) -> Value:
        graph, window, source = self.graph, node.option, node.inputs[0]
        settings = {
            "kernel_shape": list(window.size),
            "strides": list(window.strides),
            "pads": np.transpose(window.margins(source.shape)).ravel().tolist(),
        }
        x = self.convert("DequantizeLinear", graph.node("Transpose", x, perm=_TO_CHANNELS_FIRST), source.grid)
        if node.values is None:
            y = graph.node("MaxPool" if node.kind == "max_pool" else "AveragePool", x, **settings)
        else:
            groups = source.shape[3] if node.kind == "depthwise" else 1
            y = graph.node(
                "Conv", x, *self._weights(node), group=groups, dilations=list(window.dilation), **settings
            )
        return graph.node("Transpose", self._quantized(node, y), perm=_TO_CHANNELS_LAST)

    def _move(self, node: Node, x: Value) -> Value:
        if node.kind == "slice":
            starts, ends, steps = zip(
                *((one.start, one[-1] + 1, one.step) for one in node.option), strict=True
            )
            return self.graph.node("Slice", x, *map(self._list, (starts, ends, range(len(steps)), steps)))
        if node.kind == "transpose":
            return self.graph.node("Transpose", x, perm=list(node.option))
        return self.graph.reshape(x, node.shape)

    def _in_float(self, node: Node, x: Value, *others: Value) -> Value:
        make = self.graph.node
        match node.kind:
            case "linear":
                return make("Gemm", x, *self._weights(node), transB=int(node.grid.bits == 16))
            case "matmul":
                return make("MatMul", x, *others)
            case "mean":
                return make("ReduceMean", x, axes=[1])
            case "softmax":
                return make("Softmax", x)
            case "rsqrt":
                return make("Reciprocal", make("Sqrt", x))
            case "leaky_relu":
                return make("LeakyRelu", x, alpha=float(node.option))
            case "concat":
                return make("Concat", x, *others, axis=node.option)
            case "pad":
                return make("Pad", x, self._list(np.transpose(node.option).ravel()))
            case "requantize":
                return x
        return make(_PLAIN[node.kind], x, *others)

    def emit(self, node: Node, inputs: list[Value]) -> Value:
        graph, grids = self.graph, [one.grid for one in node.inputs]
        if node.kind == "constant":
            return self._integers(node.values, node.grid)
        if node.kind == "gather":
            return graph.node(
                "Gather",
                self._integers(node.values, node.grid, None if node.is_mask else node.layer),
                *inputs,
            )
        if node.kind == "requantize" and node.inputs[0] in self._softmaxes:  # it needs no 16 bits in between
            return self._quantized(node, self._softmaxes[node.inputs[0]])
        if node.kind in MOVES:
            return self._move(node, *inputs)
        if node.kind in ("conv", "depthwise", "max_pool", "avg_pool"):
            return self._windowed(node, *inputs)
        if node.kind == "linear":
            inputs = [graph.reshape(inputs[0], [-1, len(node.values)])]
        elif node.kind == "matmul":
            rank = len(node.inputs[1].shape)
            inputs[1] = graph.node("Transpose", inputs[1], perm=[*range(rank - 2), rank - 1, rank - 2])
        elif node.kind == "softmax":
            grids = [grids[0]._replace(scale=grids[0].scale * node.option)]
        floats = (self.convert("DequantizeLinear", x, grid) for x, grid in zip(inputs, grids, strict=True))
        exact = self._in_float(node, *floats)
        if node.kind == "softmax" and node.grid.bits == 16:
            self._softmaxes[node] = exact
        y = self._quantized(node, exact)
        return graph.reshape(y, node.shape) if node.kind == "linear" else y


def write(integers: IntegerGraph, signature: Signature) -> bytes:
    given, returned = (
        {name: declared(name, node.grid.dtype, node.shape) for name, node in side.items()}
        for side in (integers.inputs, integers.outputs)
    )
    graph = Graph(inputs=list(given.values()))
    writer, values = _Writer(graph), {}

    def with_sign(x: Value, grid: Grid, is_signed: bool) -> Value:
        if grid.bits != 8:
            return x
        wide = graph.node("Cast", x, to=TensorProto.INT32)
        moved = graph.node("Add", wide, graph.constant(np.int32(-128 if is_signed else 128)))
        return graph.node("Cast", moved, to=TensorProto.INT8 if is_signed else TensorProto.UINT8)

    for node in integers.nodes:
        if node.kind in ("input", "ids"):
            values[node] = with_sign(given[node.option], node.grid, False)
        else:
            values[node] = writer.emit(node, [values[one] for one in node.inputs])
    outputs = [with_sign(values[node], node.grid, True) for node in integers.outputs.values()]
    graph.set_outputs(outputs, list(returned.values()))
    ends = {
        name: node.grid for name, node in {**integers.inputs, **integers.outputs}.items() if not node.is_ids
    }
    return serialize(
        graph.graph, {QUANTIZATION_KEY + name: f"{grid.scale!r} {grid.zero}" for name, grid in ends.items()}
    )
