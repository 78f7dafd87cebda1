"""AVX2 without VNNI adds each two neighbouring uint8 x int8 products in 16 bits, which can saturate."""

from __future__ import annotations

import numpy as np

from attn_runtime.arrays import Array

MAX_PAIR_SUM = 128  # 255 * 128 fits, whatever the activations are


def largest_pair_sums(kernel: Array) -> Array:
    """For each column of [in, out], the largest size of row 2i plus row 2i + 1."""
    even = len(kernel) // 2 * 2
    return np.abs(np.add(kernel[0:even:2], kernel[1:even:2], dtype=np.float32)).max(0, initial=0)


def can_saturate(integers: Array) -> bool:
    return bool(largest_pair_sums(integers).max() > MAX_PAIR_SUM)
