"""What a model file of either format holds, in the few terms that inspection needs."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

WEIGHTS_SUFFIX = ":weights"  # a site's weights are named after it, so that they can be read back
_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "bool": 8, "int16": 16, "float16": 16, "int64": 64}


REFUSED, CRASHES, WRONG, CAUTION = "does not load", "crashes", "wrong output", "caution"


@dataclass(frozen=True)
class Trap:
    effect: str
    runtimes: tuple[str, ...]
    cause: str


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    is_constant: bool = False
    scales: tuple[float, ...] = ()
    zero_point: int = 0
    can_saturate: bool = False  # ONNX int8 weights, on AVX2
    storage: str = ""  # equal for constants that are one in the file

    @property
    def count(self) -> int:
        return math.prod(size or 1 for size in self.shape)

    @property
    def bytes(self) -> int:
        return self.count * _BITS.get(self.dtype, 32) // 8


@dataclass(frozen=True)
class Operator:
    kind: str
    version: int
    inputs: tuple[Value | None, ...]  # None for an optional one that is left out
    outputs: tuple[Value, ...]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def types(self) -> str:
        present = [value for value in self.inputs[:2] if value]
        return (
            " x ".join(value.dtype for value in present)
            + " -> "
            + (self.outputs[0].dtype if self.outputs else "")
        )


@dataclass(frozen=True)
class ModelFile:
    format: str
    bytes: int
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    graphs: tuple[tuple[Operator, ...], ...]
    versions: dict[str, int] = field(default_factory=dict)  # ONNX: "ir" and each opset
    signatures: tuple[str, ...] = ()  # TFLite

    def operators(self) -> Iterator[Operator]:
        return (operator for graph in self.graphs for operator in graph)

    def kinds(self) -> list[str]:
        return sorted({operator.kind for operator in self.operators()})

    def operator_counts(self) -> Counter[tuple[str, int, str]]:
        return Counter((operator.kind, operator.version, operator.types) for operator in self.operators())

    def site_weights(self) -> Iterator[tuple[str, Value, Operator]]:
        for operator in self.operators():
            for value in operator.inputs:
                if value and WEIGHTS_SUFFIX in value.name:
                    yield value.name.rpartition(WEIGHTS_SUFFIX)[0], value, operator

    def site_types(self) -> dict[str, str]:
        types: dict[str, str] = {}
        for site, value, operator in self.site_weights():
            if types.get(site) != "int4":  # a tied table's packed bytes are looked up too
                types[site] = "int4" if operator.kind.endswith("MatMulNBits") else value.dtype.lstrip("u")
        return types

    def site_bytes(self) -> Counter[str]:
        stored = {(site, value.storage): value.bytes for site, value, _ in self.site_weights()}
        sizes: Counter[str] = Counter()
        for (site, _), size in stored.items():
            sizes[site] += size
        return sizes

    def integer_interface(self) -> dict[str, tuple[float, int]]:
        return {
            one.name: (one.scales[0], one.zero_point) for one in (*self.inputs, *self.outputs) if one.scales
        }
