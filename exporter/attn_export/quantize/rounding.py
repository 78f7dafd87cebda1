"""Round weights to integers."""

import numpy as np

from attn_export.quantize.matrices import damped
from attn_export.quantize.plan import Stored
from attn_runtime.arrays import Array

# AVX2 without VNNI adds each two neighbouring uint8 x int8 products in 16 bits, which can saturate.
MAX_PAIR_SUM = 128  # 255 * 128 fits, whatever the activations are
_PANEL = 128  # rows whose feedback is applied in one matrix product
_INT4_CLIPS = np.linspace(0.4, 1.0, 13)


def largest_pair_sums(kernel: Array) -> Array:
    """For each column of [in, out], the largest size of row 2i plus row 2i + 1."""
    even = len(kernel) // 2 * 2
    return np.abs(np.add(kernel[0:even:2], kernel[1:even:2], dtype=np.float32)).max(0, initial=0)


def can_saturate(integers: Array) -> bool:
    return bool(largest_pair_sums(integers).max() > MAX_PAIR_SUM)


def _limits(bits: int) -> tuple[int, int]:
    # TFLite's int8 kernels require -127..127; its 4-bit ones take the full range.
    return (-8, 7) if bits == 4 else (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1)


def round_nearest(matrix: Array, scales: Array, bits: int) -> Array:
    return np.clip(np.rint(matrix / scales), *_limits(bits))


def column_scales(matrix: Array, bits: int) -> Array:
    """One step size per column. With so few levels, 4-bit columns gain from clipping their tails."""
    peaks = np.abs(matrix).max(0)
    # Runtimes reject scales that are zero or subnormal.
    scales = np.maximum(peaks / _limits(bits)[1], 1e-20).astype(np.float32)
    if bits > 4:
        return scales
    candidates = (_INT4_CLIPS[:, None] * scales).astype(np.float32)
    errors = [np.square(round_nearest(matrix, one, bits) * one - matrix).sum(0) for one in candidates]
    return candidates[np.argmin(errors, axis=0), np.arange(len(scales))]


def round_with_feedback(
    kernel: Array, scales: Array, covariance: Array, bits: int, limit_pairs: bool = False
) -> Array:
    """GPTQ: each row is rounded after taking up the errors of the rows before it.

    This is its LDL form, which needs one Cholesky factor of the input covariance and no inverse.
    """
    order = np.argsort(-np.diag(covariance), kind="stable")
    backwards = order[::-1]
    factor = np.linalg.cholesky(damped(covariance[np.ix_(backwards, backwards)], 0.01))[::-1, ::-1]
    feedback = np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)  # unit lower triangular
    steps = (kernel[order] / scales).astype(np.float32)
    integers, errors = np.zeros(steps.shape, np.int8), np.empty_like(steps)
    for start in range(0, len(steps), _PANEL):
        panel = slice(start, start + _PANEL)
        targets = steps[panel] + feedback[panel, :start] @ errors[:start]
        for row, target in enumerate(targets, start):
            rounded = np.clip(np.rint(target + feedback[row, start:row] @ errors[start:row]), *_limits(bits))
            if limit_pairs and order[row] ^ 1 < len(steps):
                partner = integers[order[row] ^ 1].astype(np.float32)  # zeros until it is rounded
                rounded = np.clip(rounded, -MAX_PAIR_SUM - partner, MAX_PAIR_SUM - partner)
            integers[order[row]], errors[row] = rounded, steps[row] - rounded
    return integers


def round_kernel(kernel: Stored, second_moments: Array, bits: int, limit_pairs: bool) -> Stored:
    scales = column_scales(kernel.values, bits)
    if limit_pairs:
        scales = np.maximum(scales, largest_pair_sums(kernel.values) / np.float32(MAX_PAIR_SUM - 1))
    integers = round_with_feedback(kernel.values, scales, second_moments, bits, limit_pairs)
    return Stored(kernel.site, integers, scales, bits)


def round_storage(stored: Stored, bits: int) -> Stored:
    """Round to nearest, for weights that are only stored as integers and computed with as floats."""
    scales = column_scales(stored.values, bits)
    return Stored(stored.site, round_nearest(stored.values, scales, bits).astype(f"int{bits}"), scales, bits)
