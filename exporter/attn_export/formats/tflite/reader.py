"""Read a .tflite file."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.model_file import ModelFile, Operator, Value


def _names(enumeration: Any) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


def _listed(values: Any) -> list[Any]:
    return [] if values is None else np.asarray(values).tolist()


def read(content: bytes) -> ModelFile:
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
            storage=str(tensor.buffer),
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
