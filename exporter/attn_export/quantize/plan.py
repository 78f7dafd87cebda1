"""A plan: every number that will be in the file. Rounded or not, a plan can be run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from attn_export.quantize.spill import spilled
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_runtime.arrays import Array


@dataclass(frozen=True)
class Stored:
    """A named array: floats, or integers with a scale for each column, or for each group of its rows."""

    site: str
    values: Array
    scales: Array | None = None  # [columns] or [groups, columns]
    bits: int = 8
    mixing: Array | None = None  # of a table: it was rotated, and this matrix turns each block of a row back
    remainder: Stored | None = None  # what rounding left of the first columns, rounded too; then one of zeros

    @property
    def group(self) -> int | None:
        """How many rows share a scale, unless all do."""
        return None if self.scales is None or self.scales.ndim == 1 else len(self.values) // len(self.scales)

    def columns(self, chosen: slice) -> Stored:
        scales = None if self.scales is None else self.scales[..., chosen]
        return replace(self, values=self.values[:, chosen], scales=scales)

    def dequantized(self) -> Array:
        if self.scales is None:
            return self.values.astype(np.float32, copy=False)
        scales = np.atleast_2d(self.scales).T[..., None]  # by column, as integers lie in memory
        return (self.values.T.reshape(*scales.shape[:2], -1) * scales).reshape(len(scales), -1).T

    def spilled(self) -> Stored:
        return replace(self, values=spilled(self.values))


@dataclass(frozen=True)
class Window:
    """How a convolution gathers its inputs. Each field is (height, width)."""

    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: str = "VALID"  # or "SAME"

    def margins(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """The zeros before and after the height and the width of an NHWC input."""
        totals = [
            max((-(-side // step) - 1) * step + (size - 1) * gap + 1 - side, 0) * (self.padding == "SAME")
            for side, size, step, gap in zip(shape[1:3], self.size, self.strides, self.dilation, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]


@dataclass(frozen=True)
class Projection:
    """y = rotate((x - centre) * gain) @ weights + bias. Integer weights get int8 activations."""

    weights: Stored  # [in, out]; `in` is padded to whole rotation blocks
    bias: Array
    moments: Moments  # of x - centre
    centre: Array | None = None
    gain: Array | None = None
    rotation: int = 1
    window: Window | None = None
    is_balanced: bool = False  # x needs no conditioning, or must not get any
    is_folded: bool = False  # the norm before it applies the centre and the gain
    is_table: bool = False  # its columns are also looked up as an embedding
    one_scale: bool = False  # all tokens of a row share the activations' scale

    @classmethod
    def of(cls, name: str, linear: Linear, seen: Mapping[str, Moments]) -> Projection:
        return cls(Stored(name, linear.kernel), linear.bias, seen.get(name) or Moments.unknown(linear.inputs))

    @property
    def kernel(self) -> Array:
        return self.weights.values

    def with_kernel(self, kernel: Array) -> Projection:
        return replace(self, weights=replace(self.weights, values=kernel.astype(np.float32, copy=False)))

    def columns(self, chosen: slice) -> Projection:
        return replace(self, weights=self.weights.columns(chosen), bias=self.bias[chosen])


@dataclass(frozen=True)
class Heads:
    """How an attention layer's projections belong together. The scores' scale is already in Q."""

    count: int
    key_count: int
    inputs: Mapping[str, str]  # "qkv" (or "q" and "kv", ...) -> the projection that makes those
    widths: Mapping[str, int]  # of "q", "k" and "v"
    output: str
    zero_context: Array  # the context that stands for all zeros, for rows that attend to nothing
    is_bilinear: bool  # nothing comes between the projections of Q and K and their product

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs.values(), self.output)

    def by_query_head(self, shared: Array) -> Array:
        """Repeat an array whose first axis runs through the key heads, to run through the query heads."""
        by_head = shared.reshape(self.key_count, -1).repeat(self.count // self.key_count, 0)
        return by_head.reshape(-1, *shared.shape[1:])

    def places(self) -> Iterator[tuple[str, str, slice]]:
        """For each of "q", "k" and "v": its projection's name, and its columns there."""
        for letters, name in self.inputs.items():
            edges = pairwise(accumulate((self.widths[letter] for letter in letters), initial=0))
            yield from ((letter, name, slice(*edge)) for letter, edge in zip(letters, edges, strict=True))


@dataclass(frozen=True)
class Norm:
    gamma: Array
    beta: Array
    centres: bool = True  # False for RMSNorm
    is_rough: bool = False  # beside int8, a runtime's faster and less exact kernel will do


@dataclass(frozen=True)
class Wiring:
    """Which layer feeds which."""

    feeder: Mapping[str, str] = field(default_factory=dict)  # projection -> the site whose output it reads
    raw: frozenset[str] = frozenset()  # sites that read the model's input in the user's own units
    only_reader: frozenset[str] = frozenset()  # projections whose feeder is a norm that nothing else reads
    may_share_scale: frozenset[str] = frozenset()  # those that see no padding and have no past and future
    one_token: frozenset[str] = frozenset()  # those that see one token a row
    rows: int = 1
    is_one_layer: bool = False


@dataclass(frozen=True)
class Plan:
    projections: Mapping[str, Projection] = field(default_factory=dict)
    attention: Mapping[str, Heads] = field(default_factory=dict)
    tables: Mapping[str, Stored] = field(default_factory=dict)  # [width, rows], so each row has a scale
    norms: Mapping[str, Norm] = field(default_factory=dict)
    wiring: Wiring = field(default_factory=Wiring)
    floats: Mapping[str, str] = field(default_factory=dict)  # projection or table -> why it is not rounded

    @property
    def names(self) -> tuple[str, ...]:
        """The sites of the recipe, the manifest and the report."""
        return (*self.tables, *self.projections)

    @property
    def to_round(self) -> dict[str, Projection]:
        return {name: one for name, one in self.projections.items() if name not in self.floats}

    def parts(self) -> list[Plan]:
        """Plans that can be worked on alone: each attention layer's, and each other site's."""
        empty = replace(self, projections={}, attention={}, tables={})
        owners = {name: path for path, heads in self.attention.items() for name in heads.names}
        parts = {name: replace(empty, tables={name: table}) for name, table in self.tables.items()}
        for name, projection in self.projections.items():
            path = owners.get(name, name)
            heads = {path: self.attention[path]} if name in owners else {}
            parts[path] = parts.get(path, empty).updated({name: projection}, heads)
        return list(parts.values())

    def updated(
        self, projections: Mapping[str, Projection], attention: Mapping[str, Heads] | None = None
    ) -> Plan:
        return replace(
            self,
            projections={**self.projections, **projections},
            attention={**self.attention, **(attention or {})},
        )

    def __or__(self, other: Plan) -> Plan:
        return replace(
            self.updated(other.projections, other.attention),
            tables={**self.tables, **other.tables},
            norms={**self.norms, **other.norms},
            floats={**self.floats, **other.floats},
        )
