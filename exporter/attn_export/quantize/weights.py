"""Weights as plain arrays, in one layout whatever file they came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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
class Attention:
    """softmax(Q K^T / sqrt(depth)) V per head. Each head owns a contiguous run of columns."""

    heads: int
    query: Linear
    key: Linear
    value: Linear
    output: Linear

    @property
    def depth(self) -> int:
        return self.query.outputs // self.heads

    @property
    def value_depth(self) -> int:
        return self.value.outputs // self.heads

    @property
    def parts(self) -> dict[str, Linear]:
        """The input projections, by the letters that site names use."""
        return {"q": self.query, "k": self.key, "v": self.value}
