"""Read a .onnx file."""

from typing import Any

import onnx
from google.protobuf.message import DecodeError

from attn_export.formats.model_file import ModelFile, Operator, Value
from attn_export.quantize.rounding import can_saturate

QUANTIZATION_KEY = "quantization:"  # metadata: an int8 input's or output's "scale zero_point"


def _can_saturate(tensor: Any) -> bool:
    is_matrix = tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 2
    return is_matrix and not tensor.external_data and can_saturate(onnx.numpy_helper.to_array(tensor))


def read(content: bytes) -> ModelFile:
    try:
        model = onnx.load_model_from_string(content)
        if not model.graph.output:
            raise ValueError("it has no outputs")
        saturating = {one.name for one in model.graph.initializer if _can_saturate(one)}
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
        kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
        tensor, (scale, zero_point) = kind.tensor_type, grids.get(info.name, (None, 0))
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
            one.name: Value(
                one.name,
                type_name(one.data_type),
                tuple(one.dims),
                True,
                can_saturate=one.name in saturating,
                storage=one.name,
            )
            for one in graph.initializer
        }
        operators = []
        for node in graph.node:
            inputs, outputs = (
                [values.setdefault(name, Value(name, "?", ())) if name else None for name in names]
                for names in (node.input, node.output)
            )
            domain = node.domain or "ai.onnx"
            # protobuf gives a damaged name as bytes, which `join` refuses.
            kind = ".".join([node.op_type] if domain == "ai.onnx" else [domain, node.op_type])
            operators.append(
                Operator(kind, versions.get(domain, 0), tuple(inputs), tuple(filter(None, outputs)))
            )
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g, values)
        graphs.append(tuple(operators))

    visit(model.graph, {})
    # An empty initializer is an input's default, and no weight.
    stored = {tensor.name for tensor in model.graph.initializer if all(tensor.dims)}
    inputs = tuple(declared(info) for info in model.graph.input if info.name not in stored)
    return ModelFile(
        "onnx", len(content), inputs, tuple(map(declared, model.graph.output)), tuple(graphs), versions
    )
