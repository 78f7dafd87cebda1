"""Weights as plain arrays, in one layout whatever file they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from attn_runtime.arrays import Array


@dataclass(frozen=True)
class Linear:
    kernel: Array  # [in, out]
    bias: Array  # [out]

    @classmethod
    def of(cls, kernel: Array, bias: Array | None, input_axes: int = 1) -> Linear:
        """Flatten a kernel whose first `input_axes` axes are summed over. No bias means zeros."""
        kernel = np.asarray(kernel, np.float32)
        full_bias = np.broadcast_to(0 if bias is None else np.asarray(bias), kernel.shape[input_axes:])
        return cls(kernel.reshape(-1, full_bias.size), full_bias.astype(np.float32).reshape(-1))

    @classmethod
    def joined(cls, parts: Sequence[Linear]) -> Linear:
        """Projections of one input, side by side."""
        return cls(np.hstack([part.kernel for part in parts]), np.hstack([part.bias for part in parts]))

    @property
    def inputs(self) -> int:
        return self.kernel.shape[0]

    @property
    def outputs(self) -> int:
        return self.kernel.shape[1]


@dataclass(frozen=True)
class Span:
    """How many positions before and after its own a query sees. The default is causal attention."""

    behind: int | None = None  # None for all
    ahead: int = 0


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm on each head of Q and of K."""

    query: Array  # [depth]: the gains, times the scores' scale
    key: Array
    epsilon: float


@dataclass(frozen=True)
class Scoring:
    """What goes into an attention layer's scores besides Q K^T / sqrt(depth)."""

    norm: HeadNorm | None = None
    frequencies: Array | None = None  # of rotary positions: [depth / 2], in radians a position
    # [heads, 2 * reach + 1], by how far the key is after the query. Those further off get the ends' values.
    bias: Array | None = None
    window: Span | None = None

    @property
    def is_bilinear(self) -> bool:
        """Whether Q and K meet as they are projected, so that their weights may be changed together."""
        return self.norm is None and self.frequencies is None

    @property
    def is_plain(self) -> bool:
        return self.is_bilinear and self.bias is None and self.window is None

    def query_scale(self, depth: int) -> float:
        return 1 if self.norm else depth**-0.5


@dataclass(frozen=True)
class Attention:
    """softmax(Q K^T / sqrt(depth)) V per head. Each head owns a contiguous run of columns."""

    heads: int
    query: Linear
    key: Linear  # it may have fewer heads, as V then has
    value: Linear
    output: Linear
    scoring: Scoring = field(default=Scoring(), kw_only=True)

    @property
    def depth(self) -> int:
        return self.query.outputs // self.heads

    @property
    def key_heads(self) -> int:
        return self.key.outputs // self.depth

    @property
    def value_depth(self) -> int:
        return self.value.outputs // self.key_heads

    @property
    def parts(self) -> dict[str, Linear]:
        """The input projections, by the letters that site names use."""
        return {"q": self.query, "k": self.key, "v": self.value}
