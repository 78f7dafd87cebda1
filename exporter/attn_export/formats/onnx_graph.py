"""Add nodes and initializers to an ONNX graph."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from attn_export.inspection.model_file import WEIGHTS_SUFFIX
from attn_export.quantize.projection import Stored
from attn_export.quantize.saturation import can_saturate

IR_VERSION, OPSET, MICROSOFT = 8, 17, "com.microsoft"  # what onnxruntime 1.16 and later load


class Graph:
    """Tensors are names. Equal constants become one initializer, shared by every branch."""

    def __init__(self, prefix: str, initializers: dict[str, onnx.TensorProto]) -> None:
        self.prefix, self.initializers = prefix, initializers
        self.nodes: list[onnx.NodeProto] = []
        self._made: dict[str, list[str]] = {}

    def constant(self, values: Any, site: str | None = None) -> str:
        array = np.array(values, order="C", copy=None)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        name = f"{site}{WEIGHTS_SUFFIX}:{digest}" if site else digest
        if name not in self.initializers:
            self.initializers[name] = numpy_helper.from_array(array, name)
        return name

    def multiple(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        """A node with `count` outputs. A node that is already there is reused."""
        key = repr((kind, inputs, attributes))
        if key not in self._made:
            self._made[key] = [f"{self.prefix}{len(self._made)}_{index}" for index in range(count)]
            domain, _, name = kind.rpartition(".")
            self.nodes.append(helper.make_node(name, inputs, self._made[key], domain=domain, **attributes))
        return self._made[key]

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.multiple(1, kind, *inputs, **attributes)[0]

    def reshape(self, tensor: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", tensor, self.constant(np.array(shape, np.int64)))

    def name_as(self, tensor: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [tensor], [name]))


def int8_weights(graph: Graph, weights: Stored) -> list[str]:
    """Values, scales and zero points. Weights that could saturate as int8 are written as uint8."""
    values, zeros = weights.values, np.zeros(weights.values.shape[1], np.int8)
    if can_saturate(values):
        values, zeros = (array.view(np.uint8) ^ 128 for array in (values, zeros))
    return [graph.constant(values, weights.site), graph.constant(weights.scales), graph.constant(zeros)]


def value_info(name: str, dtype: str, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def serialize(
    graph: Graph,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    shapes: Sequence[onnx.ValueInfoProto] = (),
    metadata: dict[str, str] | None = None,
) -> bytes:
    initializers = [graph.initializers[name] for name in sorted(graph.initializers)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "main", inputs, outputs, initializers, value_info=shapes),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(MICROSOFT, 1)],
        producer_name="attn-export",
    )
    helper.set_model_props(model, metadata or {})
    return model.SerializeToString(deterministic=True)
