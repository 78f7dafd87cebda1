"""Add tensors and operators to a TFLite flatbuffer."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from attn_export.formats.model_file import WEIGHTS_SUFFIX
from attn_export.formats.stand_ins import group_scales, pack_nibbles
from attn_export.quantize import spill
from attn_export.quantize.plan import Stored
from attn_runtime.arrays import Array

_ARITHMETIC = (schema.AddOptionsT, schema.MulOptionsT, schema.SubOptionsT)


class Graph:
    """One subgraph of a model. Tensors are indices."""

    def __init__(self, model: Any, subgraph: Any) -> None:
        self.model, self.subgraph = model, subgraph

    def shape(self, tensor: int) -> list[int]:
        return [int(size) for size in self.subgraph.tensors[tensor].shape]

    def tensor(
        self, shape: Sequence[int | None], dtype: str = "float32", scales: Any = None, zero_point: int = 0
    ) -> int:
        """`scales` is one number, or one for each index of the first axis."""
        tensor: Any = schema.TensorT()  # its annotations ask for lists, where arrays are packed faster
        tensor.shape, tensor.type = [size or 1 for size in shape], getattr(schema.TensorType, dtype.upper())
        if scales is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scales).astype(np.float32)
            tensor.quantization.zeroPoint = np.full(np.size(scales), zero_point, np.int64)
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def constant(
        self, values: Array, site: str | None = None, scales: Any = None, bits: int = 8, zero_point: int = 0
    ) -> int:
        index = self.tensor(values.shape, "int4" if bits == 4 else values.dtype.name, scales, zero_point)
        buffer: Any = schema.BufferT()
        buffer.data = (
            pack_nibbles(values) if bits == 4 else np.ascontiguousarray(values).view(np.uint8).ravel()
        )
        spill.release()
        self.model.buffers.append(buffer)
        self.subgraph.tensors[index].buffer = len(self.model.buffers) - 1
        self.subgraph.tensors[index].name = site + WEIGHTS_SUFFIX if site else None
        return index

    def grouped(self, weights: Stored) -> int:
        """int4 weights, [out, in], with a scale for each group of a row."""
        scales = self.constant(group_scales(weights))
        index = self.constant(weights.values.T, weights.site, bits=4)
        self.subgraph.tensors[index].quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(scales, -1, weights.group),
        )
        return index

    def operator(
        self, name: str, version: int, inputs: Sequence[int], output: int, options: str = "", **fields: Any
    ) -> int:
        code = schema.OperatorCodeT()
        code.builtinCode, code.version = getattr(schema.BuiltinOperator, name), version
        code.deprecatedBuiltinCode = min(
            code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        )
        self.model.operatorCodes.append(code)
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        operator.inputs, operator.outputs = list(inputs), [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        self.subgraph.operators.append(operator)
        return output


def append(model: Any, other: Any) -> None:
    """Move another model's graphs into this one. They must not call each other."""
    for subgraph in other.subgraphs:
        for tensor in subgraph.tensors:
            tensor.buffer += len(model.buffers)
        for operator in subgraph.operators:
            operator.opcodeIndex += len(model.operatorCodes)
    for definition in other.signatureDefs:
        definition.subgraphIndex += len(model.subgraphs)
    for name in ("buffers", "operatorCodes", "subgraphs", "signatureDefs"):
        getattr(model, name).extend(getattr(other, name))


def _pooled(pool: dict[Any, tuple[int, Any]], key: Any, item: Any) -> int:
    """The index of the first item that was added under this key."""
    return pool.setdefault(key, (len(pool), item))[0]


class _Shared:
    """A table that is written once, however many graphs or unrolled steps hold an equal one."""

    def __init__(self, table: Any, written: dict[Any, int]) -> None:
        self._table, self._written = table, written

    def Pack(self, builder: Any) -> int:
        key = _contents(self._table)
        if key not in self._written:
            self._written[key] = self._table.Pack(builder)
        return self._written[key]


class _Builder(flatbuffers.Builder):
    """Writes equal lists once, such as the zero points of weights with as many channels."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._lists: dict[Any, int] = {}

    def CreateNumpyVector(self, values: Array) -> int:
        if values.dtype == np.uint8:  # a buffer, and those are distinct already
            spill.release()
            self.Prep(8, values.size)  # for int64 constants, which LiteRT would copy, with a warning
            return int(super().CreateNumpyVector(values))
        key = values.dtype, values.tobytes()
        if key not in self._lists:
            self._lists[key] = super().CreateNumpyVector(values)
        return self._lists[key]


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, list):
        return tuple(map(_contents, value))
    return (type(value), *map(_contents, vars(value).values())) if hasattr(value, "__dict__") else value


def _sharing(subgraph: Any, written: dict[Any, int]) -> Any:
    shared = copy.copy(subgraph)
    shared.tensors = [_Shared(tensor, written) for tensor in subgraph.tensors]
    shared.operators = list(map(copy.copy, subgraph.operators))
    for operator in shared.operators:
        if (
            isinstance(operator.builtinOptions, _ARITHMETIC)
            and not operator.builtinOptions.fusedActivationFunction
        ):
            operator.builtinOptionsType, operator.builtinOptions = 0, None  # the same, in 8 bytes less
        operator.builtinOptions = operator.builtinOptions and _Shared(operator.builtinOptions, written)
    return shared


def serialize(model: Any) -> bytes:
    """Write the model with each buffer, tensor and operator code once, and nothing that is unused."""
    codes: dict[Any, tuple[int, Any]] = {}
    buffers = {None: (0, schema.BufferT())}  # by convention buffer 0 is empty
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            buffer = model.buffers[tensor.buffer]
            key = (
                None if buffer.data is None or not len(buffer.data) else hashlib.sha256(buffer.data).digest()
            )
            tensor.buffer = _pooled(buffers, key, buffer)
            if key and len(buffer.data) >= spill.LARGE_ARRAY:
                spill.release()
        for operator in subgraph.operators:
            code = model.operatorCodes[operator.opcodeIndex]
            operator.opcodeIndex = _pooled(codes, (code.builtinCode, code.version), code)
    for entry in model.metadata or ():
        entry.buffer = _pooled(buffers, entry.name, model.buffers[entry.buffer])
    model.buffers, model.operatorCodes = ([item for _, item in pool.values()] for pool in (buffers, codes))
    model.metadataBuffer, model.description = None, "attn-export"
    builder = _Builder(sum(len(buffer.data) for buffer in model.buffers[1:]) + (1 << 20))
    written: dict[Any, int] = {}
    shared = copy.copy(model)
    shared.subgraphs = [_sharing(subgraph, written) for subgraph in model.subgraphs]
    builder.Finish(shared.Pack(builder), file_identifier=b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])
