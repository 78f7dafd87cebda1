"""Ways to prepare a projection's input for int8, which leave its function as it is, and the error of each."""

from dataclasses import replace

import numpy as np

from attn_export.quantize.matrices import rotate_rows, rotation, slabs
from attn_export.quantize.plan import Projection
from attn_runtime.arrays import Array

SIGN_PATTERNS = 128
FEEDBACK_SHARE = 0.6  # of the weights' rounding error that error feedback leaves, on trained layers


def _floored(values: Array) -> Array:
    """A channel that was quiet in calibration may not stay so."""
    return np.maximum(values.astype(np.float64), max(0.02 * np.median(values), 1e-8 * values.max(), 1e-30))


def _sensitivity(projection: Projection) -> Array:
    measured, kernel = projection.moments.sensitivity, projection.kernel
    return np.einsum("io,io->i", kernel, kernel) if measured is None else measured


def smoothed(projection: Projection, before_rotation: bool) -> Projection:
    """Scale each channel so that its noise and its weights' noise cost about the same, after SmoothQuant."""
    moments = projection.moments
    # Alone, the scale has to flatten the peaks; a rotation does that, but spreads the mean over all tokens.
    mean_share, strength = (2, 0.3) if before_rotation else (0.3, 0.4)
    power = np.diag(moments.covariance) + mean_share * np.square(moments.trusted_mean)
    gain = _floored(_sensitivity(projection)) ** 0.25 / _floored(power) ** strength
    gain = (gain / np.median(gain)).astype(np.float32)
    return replace(projection.with_kernel(projection.kernel / gain[:, None]), gain=gain)


def _signs(projection: Projection, block: int) -> Array:
    """A Hadamard matrix gathers a smooth or constant token into one channel. Mixed signs prevent that.

    Each block takes, of some random patterns, the one that spreads the data most evenly.
    """
    random, channels = np.random.RandomState(0), len(projection.kernel)
    if not projection.moments.is_measured:
        return random.choice(np.array([-1, 1], np.float32), channels)
    gain = np.ones(channels, np.float32) if projection.gain is None else projection.gain
    patterns = random.choice(np.array([-1, 1], np.float32), (SIGN_PATTERNS, block))
    mixings, chosen, mean = patterns[:, :, None] * rotation(block), [], projection.moments.trusted_mean
    for own in (slice(start, start + block) for start in range(0, channels, block)):
        second = projection.moments.covariance[own, own] + np.outer(mean[own], mean[own])
        second = np.pad(second * np.outer(gain[own], gain[own]), (0, block - len(second)))
        powers = (mixings * (second @ mixings)).sum(1)
        chosen.append(patterns[(powers**3).sum(1).argmin()])
    return np.concatenate(chosen)[:channels]


def rotated(projection: Projection, block: int) -> Projection:
    """Mix blocks of channels, after QuaRot, so that no channel dominates a token's range."""
    given, signs = projection.kernel, _signs(projection, block)
    kernel = np.zeros((len(given) + -len(given) % block, given.shape[1]), np.float32)
    for part in slabs(given):
        np.multiply(given[:, part], signs[:, None], out=kernel[: len(given), part])
        kernel[:, part] = rotate_rows(kernel[:, part], block)
    gain = signs if projection.gain is None else signs * projection.gain
    return replace(projection.with_kernel(kernel), gain=gain, rotation=block)


def noise(plain: Projection, conditioned: Projection, symmetric: bool) -> float:
    """The error that int8 would add to the output, simulated on a sample of calibration tokens."""
    moments, block = plain.moments, conditioned.rotation
    assert moments.sample is not None
    gain = np.ones(len(plain.kernel), np.float32) if conditioned.gain is None else conditioned.gain
    tokens = (moments.mean + moments.sample.deviations) * gain
    tokens = rotate_rows(np.pad(tokens, ((0, 0), (0, -len(gain) % block))).T, block).T
    axis = None if conditioned.one_scale else 1
    high, low = tokens.max(axis, initial=0), tokens.min(axis, initial=0)
    span = 2 * np.maximum(high, -low) if symmetric and not conditioned.one_scale else high - low
    weights, sensitivity = moments.sample.weights, _sensitivity(plain)
    # In units of the kernel's own energy, whether or not the sensitivities were measured.
    reach = (sensitivity / gain**2).sum() / (sensitivity.sum() or 1) * np.vdot(plain.kernel, plain.kernel)
    from_inputs = (weights * np.square(span / 255.0)).sum() / (weights.sum() or 1) * reach
    steps = np.maximum(conditioned.kernel.max(0), -conditioned.kernel.min(0)) / 127
    from_weights = FEEDBACK_SHARE * np.square(steps).sum() * (np.diag(moments.covariance) * gain**2).sum()
    return float(from_inputs + from_weights) / 12
