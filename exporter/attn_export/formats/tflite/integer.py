"""An integer-only graph as a TFLite file, in the operators that LiteRT, TFLite Micro and Vela all have."""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.tflite.graph import Graph, serialize
from attn_export.integer.graph import PRODUCTS, IntegerGraph, Node
from attn_runtime.bundle.signature import Signature

# kind -> the operator, its versions for 8 and for 16 bits, and the type of its options
_OPERATORS = {
    "linear": ("FULLY_CONNECTED", 5, 7, "FullyConnected"),
    "conv": ("CONV_2D", 3, 4, "Conv2D"),
    "depthwise": ("DEPTHWISE_CONV_2D", 3, 5, "DepthwiseConv2D"),
    "matmul": ("BATCH_MATMUL", 2, 3, "BatchMatMul"),
    "gather": ("GATHER", 2, 2, "Gather"),
    "add": ("ADD", 2, 3, "Add"),
    "sub": ("SUB", 2, 5, "Sub"),
    **dict.fromkeys(("mul", "masked"), ("MUL", 3, 4, "Mul")),
    "mean": ("MEAN", 2, 3, "Reducer"),
    "max_pool": ("MAX_POOL_2D", 2, 3, "Pool2D"),
    "avg_pool": ("AVERAGE_POOL_2D", 2, 3, "Pool2D"),
    "softmax": ("SOFTMAX", 2, 3, "Softmax"),
    "sigmoid": ("LOGISTIC", 2, 3, ""),
    "tanh": ("TANH", 2, 3, ""),
    "rsqrt": ("RSQRT", 2, 3, ""),
    "leaky_relu": ("LEAKY_RELU", 2, 2, "LeakyRelu"),
    "requantize": ("QUANTIZE", 1, 2, ""),
    "reshape": ("RESHAPE", 1, 1, ""),
    "transpose": ("TRANSPOSE", 2, 5, ""),
    "slice": ("STRIDED_SLICE", 2, 5, "StridedSlice"),
    "concat": ("CONCATENATION", 2, 3, "Concatenation"),
    "pad": ("PAD", 2, 3, ""),
}
_IN_PLACE = ("add", "sub", "mul", "masked", "softmax", "reshape")


def _options(node: Node) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if node.ceiling is not None and node.kind != "requantize":
        activations = schema.ActivationFunctionType
        fields["fusedActivationFunction"] = (
            activations.RELU if math.isinf(node.ceiling) else activations.RELU6
        )
    match node.kind, node.option:
        case "conv" | "depthwise" | "max_pool" | "avg_pool" as kind, window:
            fields |= {"padding": getattr(schema.Padding, window.padding)}
            fields |= dict(zip(("strideH", "strideW"), window.strides, strict=True))
            if kind not in PRODUCTS:
                return fields | dict(zip(("filterHeight", "filterWidth"), window.size, strict=True))
            fields |= dict(zip(("dilationHFactor", "dilationWFactor"), window.dilation, strict=True))
            return fields | (
                {"depthMultiplier": node.shape[3] // node.inputs[0].shape[3]} if kind == "depthwise" else {}
            )
        case "add" | "sub", _:
            return fields | {"potScaleInt16": False}
    name = {"linear": "keepNumDims", "matmul": "adjY", "mean": "keepDims"}.get(node.kind)
    settings = {"softmax": "beta", "leaky_relu": "alpha", "concat": "axis"}.get(node.kind)
    return fields | ({name: True} if name else {settings: node.option} if settings else {})


def _settings(node: Node) -> list[Any]:
    """The operator's inputs that are lists of whole numbers."""
    if node.kind == "slice":
        return list(zip(*((one.start, one[-1] + 1, one.step) for one in node.option), strict=True))
    return {"reshape": [node.shape], "transpose": [node.option], "pad": [node.option], "mean": [[1]]}.get(
        node.kind, []
    )


def _weights(graph: Graph, node: Node) -> list[int]:
    kernel = np.rint(node.values / node.scales).astype(np.int8)
    if node.kind == "depthwise":
        kernel = kernel.reshape(1, *node.option.size, -1)
    else:
        kernel = kernel.T.reshape(node.shape[-1], *(node.option.size if node.option else ()), -1)
    weights = graph.constant(kernel, node.layer, node.scales)
    graph.subgraph.tensors[weights].quantization.quantizedDimension = 3 * (node.kind == "depthwise")
    # Always with a bias: without one, tflite-runtime 2.14 segfaults on ARM.
    scales = node.inputs[0].grid.scale * node.scales.astype(np.float64)
    return [
        weights,
        graph.constant(np.rint(node.bias / scales).astype(f"int{4 * node.grid.bits}"), scales=scales),
    ]


def _emit(graph: Graph, node: Node, inputs: list[int]) -> int:
    grid = node.grid
    if node.kind == "constant":
        return graph.constant(grid.integers(node.values), scales=grid.scale, zero_point=grid.zero)
    result = graph.tensor(node.shape, grid.dtype, None if node.is_ids else grid.scale, grid.zero)
    if not node.inputs:
        return result
    if node.kind == "gather":
        site = None if node.is_mask else node.layer
        inputs = [graph.constant(grid.integers(node.values), site, grid.scale, zero_point=grid.zero), *inputs]
    inputs += _weights(graph, node) if node.kind in PRODUCTS else []
    inputs += [graph.constant(np.array(one, np.int32)) for one in _settings(node)]
    name, narrow, wide, options = _OPERATORS[node.kind]
    version = wide if node.inputs[0].grid.bits == 16 else narrow
    return graph.operator(name, version, inputs, result, options and f"{options}Options", **_options(node))


def _would_be_overwritten(integers: IntegerGraph, node: Node) -> bool:
    """In LiteRT a RESHAPE shares its input's memory, and its reader may write there too early."""
    reader, *others = integers.readers[node] or [None]
    is_in_place = reader is not None and not others and reader.kind in _IN_PLACE
    return node.kind == "reshape" and is_in_place and len(integers.readers[node.inputs[0]]) > 1


def write(integers: IntegerGraph, signature: Signature) -> bytes:
    subgraph: Any = schema.SubGraphT(tensors=[], operators=[])
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[subgraph], buffers=[schema.BufferT()])
    graph = Graph(model, subgraph)
    tensors: dict[Node, int] = {}
    for node in integers.nodes:
        tensors[node] = _emit(graph, node, [tensors[one] for one in node.inputs])
        if _would_be_overwritten(integers, node):
            copy = Node("slice", (node,), node.shape, tuple(map(range, node.shape)), grid=node.grid)
            tensors[node] = _emit(graph, copy, [tensors[node]])
    inputs, outputs = (
        [schema.TensorMapT(name, tensors[node]) for name, node in side.items()]
        for side in (integers.inputs, integers.outputs)
    )
    subgraph.inputs, subgraph.outputs = ([one.tensorIndex for one in side] for side in (inputs, outputs))
    for entry in (*inputs, *outputs):
        subgraph.tensors[entry.tensorIndex].name = entry.name
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, signature.graph_name(signature.graphs[-1]))]
    return serialize(model)
