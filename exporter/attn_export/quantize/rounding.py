"""Round weights to integers."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import scipy.linalg

from attn_export.quantize.matrices import damped, slabs
from attn_export.quantize.plan import Stored
from attn_runtime.arrays import Array

# AVX2 without VNNI adds each two neighbouring uint8 x int8 products in 16 bits, which can saturate.
MAX_PAIR_SUM = 128  # 255 * 128 fits, whatever the activations are
GROUP = 32  # int4 weights that share a scale; the fewest that XNNPACK takes
_PANEL, _STRIP = 256, 16  # rows whose feedback is applied in one matrix product
_COLUMN_CLIPS, _GROUP_CLIPS = np.linspace(0.4, 1.0, 13), np.linspace(0.82, 1.06, 5)
_WIDE = 4096
_HALF = np.finfo(np.float16)


def largest_pair_sums(kernel: Array) -> Array:
    """For each column of [in, out], the largest size of row 2i plus row 2i + 1."""
    even = len(kernel) // 2 * 2
    return np.abs(np.add(kernel[0:even:2], kernel[1:even:2], dtype=np.float32)).max(0, initial=0)


def can_saturate(integers: Array) -> bool:
    return any(largest_pair_sums(integers[:, part]).max() > MAX_PAIR_SUM for part in slabs(integers))


def _limits(bits: int) -> tuple[int, int]:
    # TFLite's int8 kernels require -127..127; its 4-bit ones take the full range.
    return (-8, 7) if bits == 4 else (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1)


def round_nearest(matrix: Array, scales: Array, bits: int) -> Array:
    return np.clip(np.rint(matrix / scales), *_limits(bits))


def _best_clipped(matrix: Array, candidates: Array) -> Array:
    """Of several int4 scales for each column, the one with the least error. Clipping the tails can pay."""
    errors = [np.square(round_nearest(matrix, one, 4) * one - matrix).sum(0) for one in candidates]
    return np.take_along_axis(candidates, np.argmin(errors, axis=0)[None], 0)[0]


def column_scales(matrix: Array, bits: int) -> Array:
    # Runtimes reject scales that are zero or subnormal.
    peaks = np.maximum(matrix.max(0), -matrix.min(0))
    scales = np.maximum(peaks / _limits(bits)[1], 1e-20).astype(np.float32)
    return scales if bits > 4 else _best_clipped(matrix, (_COLUMN_CLIPS[:, None] * scales).astype(np.float32))


def _group_scales(matrix: Array, size: int) -> Array:
    """[in / size, out]. Files hold them as fp16, and XNNPACK as bfloat16, so they are exact in both."""

    def of_group(group: Array) -> Array:
        widest = np.maximum(group.max(0) / 7, group.min(0) / -8)
        candidates = np.maximum(_GROUP_CLIPS[:, None] * widest, _HALF.tiny).astype(ml_dtypes.bfloat16)
        return _best_clipped(group, candidates.astype(np.float32))

    return np.stack([of_group(group) for group in np.split(matrix, len(matrix) // size)])


def group_size(kernel: Array) -> int | None:
    """None if the groups would not be whole, or their scales would leave fp16's range."""
    peak = max(kernel.max(), -kernel.min())
    fits = 64 * _HALF.tiny < peak < _HALF.max
    return GROUP if fits and len(kernel) % GROUP == 0 else None


def _cholesky(matrix: Array) -> Array:
    """NumPy's takes seven times a float32 matrix's memory. SciPy's threads slow it down on small ones."""
    if len(matrix) < _WIDE:
        return np.linalg.cholesky(matrix)
    return np.asarray(scipy.linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False).T)


class Feedback(NamedTuple):
    order: Array  # of the rows
    shares: Array  # unit lower triangular: how much of each earlier row's error a row takes up

    @classmethod
    def of(cls, covariance: Array) -> Feedback:
        """GPTQ's LDL form, which needs one Cholesky factor of the input covariance and no inverse."""
        backwards = np.argsort(-np.diag(covariance), kind="stable")[::-1]
        matrix = damped(covariance.take(backwards, 0).take(backwards, 1), 0.01)
        factor = _cholesky(matrix)[::-1, ::-1]
        return cls(backwards[::-1], np.ascontiguousarray((factor / np.diag(factor)).T, np.float32))


def round_with_feedback(
    kernel: Array, scales: Array, feedback: Feedback, bits: int, limit_pairs: bool = False
) -> Array:
    """GPTQ: each row is rounded after taking up the errors of the rows before it."""
    (order, shares), scales = feedback, np.atleast_2d(scales)  # [groups, out]
    weights, (low, high), size = kernel[order].astype(np.float32), _limits(bits), len(kernel) // len(scales)
    integers, errors = np.zeros(kernel.shape, np.int8), weights.copy()  # until it is rounded, a row's target
    for row, place in enumerate(order.tolist()):
        panel, strip = row - row % _PANEL, row - row % _STRIP
        if row == panel:
            errors[row : row + _PANEL] += shares[row : row + _PANEL, :row] @ errors[:row]
        elif row == strip:
            errors[row : row + _STRIP] += shares[row : row + _STRIP, panel:row] @ errors[panel:row]
        step = scales[place // size]
        rounded = np.rint((errors[row] + shares[row, strip:row] @ errors[strip:row]) / step).clip(low, high)
        if limit_pairs and place ^ 1 < len(kernel):
            partner = integers[place ^ 1].astype(np.float32)  # zeros until it is rounded
            rounded = rounded.clip(-MAX_PAIR_SUM - partner, MAX_PAIR_SUM - partner)
        integers[place], errors[row] = rounded, weights[row] - rounded * step
    return integers


def round_kernel(kernel: Stored, second_moments: Array, bits: int, limit_pairs: bool) -> Stored:
    size, feedback = group_size(kernel.values) if bits == 4 else None, Feedback.of(second_moments)
    integers, scales = np.empty(kernel.values.shape, np.int8, order="F"), []  # as most files lay them out
    for part in slabs(kernel.values):
        slab = np.ascontiguousarray(kernel.values[:, part], np.float32)
        own = _group_scales(slab, size) if size else column_scales(slab, bits)
        if limit_pairs:
            own = np.maximum(own, largest_pair_sums(slab) / np.float32(MAX_PAIR_SUM - 1))
        integers[:, part] = round_with_feedback(slab, own, feedback, bits, limit_pairs)
        scales.append(own)
    return Stored(kernel.site, integers, np.concatenate(scales, -1), bits)


def round_storage(stored: Stored, bits: int) -> Stored:
    """Round to nearest, for weights that are only stored as integers and computed with as floats."""
    scales, integers = column_scales(stored.values, bits), np.empty_like(stored.values, f"int{bits}")
    for part in slabs(integers):
        integers[:, part] = round_nearest(stored.values[:, part], scales[part], bits)
    return Stored(stored.site, integers, scales, bits)
