"""Read a .tflite or .onnx file from any tool, without running it."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from attn_export.inspection.model_file import ModelFile, Operator, Value
from attn_runtime.errors import AttnError, first_line

QUANTIZATION_KEY = "quantization:"  # ONNX metadata: an int8 input's or output's "scale zero_point"


def read_model(content: bytes, label: str) -> ModelFile:
    try:
        return _read_tflite(content) if content[4:8] == b"TFL3" else _read_onnx(content)
    except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
        raise AttnError(
            f"{label} is not a whole TFLite or ONNX model ({first_line(error)}). Copy or convert it again."
        ) from None


def _names(enumeration: Any) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


def _listed(values: Any) -> list[Any]:
    return [] if values is None else np.asarray(values).tolist()


def _read_tflite(content: bytes) -> ModelFile:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    builtins, types = _names(schema.BuiltinOperator), _names(schema.TensorType)

    def value(tensor: Any, name: bytes | None = None) -> Value:
        buffer, grid = model.buffers[tensor.buffer], tensor.quantization
        return Value(
            (name or tensor.name or b"").decode(errors="replace"),
            types.get(tensor.type, "unknown").lower(),
            tuple(_listed(tensor.shape)),
            is_constant=bool(buffer.size) or (buffer.data is not None and len(buffer.data) > 0),
            scales=tuple(_listed(grid and grid.scale)),
            zero_point=(_listed(grid and grid.zeroPoint) or [0])[0],
        )

    def operator(entry: Any, values: list[Value]) -> Operator:
        code = model.operatorCodes[entry.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        kind = (
            f"custom:{code.customCode.decode()}"
            if code.customCode
            else builtins.get(number, f"builtin {number}")
        )
        inputs = tuple(None if index < 0 else values[index] for index in _listed(entry.inputs))
        return Operator(kind, code.version, inputs, tuple(values[index] for index in _listed(entry.outputs)))

    graphs = []
    for subgraph in model.subgraphs:
        values = [value(tensor) for tensor in subgraph.tensors]
        graphs.append(tuple(operator(entry, values) for entry in subgraph.operators or ()))

    def side(name: str) -> tuple[Value, ...]:
        if not model.signatureDefs:
            return tuple(
                value(model.subgraphs[0].tensors[index]) for index in getattr(model.subgraphs[0], name)
            )
        first = model.signatureDefs[0]
        tensors = model.subgraphs[first.subgraphIndex].tensors
        return tuple(value(tensors[entry.tensorIndex], entry.name) for entry in getattr(first, name))

    signatures = tuple(definition.signatureKey.decode() for definition in model.signatureDefs or ())
    return ModelFile(
        "tflite", len(content), side("inputs"), side("outputs"), tuple(graphs), signatures=signatures
    )


def _read_onnx(content: bytes) -> ModelFile:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(content)
        if not model.graph.output:
            raise ValueError("it has no outputs")
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) > 1024:  # inference copies the model, and needs only small constants
                tensor.ClearField("raw_data")
        model = onnx.shape_inference.infer_shapes(model)
    except (DecodeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error)) from None
    versions = {"ir": model.ir_version} | {one.domain or "ai.onnx": one.version for one in model.opset_import}
    grids = {
        one.key.removeprefix(QUANTIZATION_KEY): one.value.split()
        for one in model.metadata_props
        if one.key.startswith(QUANTIZATION_KEY)
    }
    graphs: list[tuple[Operator, ...]] = []

    def type_name(number: int) -> str:
        name = str(onnx.TensorProto.DataType.Name(number)).lower()
        return {"float": "float32", "double": "float64", "undefined": "?"}.get(name, name)

    def declared(info: Any) -> Value:
        tensor, (scale, zero_point) = info.type.tensor_type, grids.get(info.name, (None, 0))
        shape = tuple(size.dim_value or None for size in tensor.shape.dim)
        return Value(
            info.name,
            type_name(tensor.elem_type),
            shape,
            False,
            (float(scale),) if scale else (),
            int(zero_point),
        )

    def visit(graph: Any, outer: dict[str, Value]) -> None:
        values = outer | {
            info.name: declared(info) for info in (*graph.input, *graph.value_info, *graph.output)
        }
        values |= {
            one.name: Value(one.name, type_name(one.data_type), tuple(one.dims), True)
            for one in graph.initializer
        }
        operators = []
        for node in graph.node:
            inputs, outputs = (
                [values.setdefault(name, Value(name, "?", ())) if name else None for name in names]
                for names in (node.input, node.output)
            )
            domain = node.domain or "ai.onnx"
            kind = node.op_type if domain == "ai.onnx" else f"{domain}.{node.op_type}"
            operators.append(
                Operator(kind, versions.get(domain, 0), tuple(inputs), tuple(filter(None, outputs)))
            )
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g, values)
        graphs.append(tuple(operators))

    visit(model.graph, {})
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = tuple(declared(info) for info in model.graph.input if info.name not in stored)
    return ModelFile(
        "onnx", len(content), inputs, tuple(map(declared, model.graph.output)), tuple(graphs), versions
    )
