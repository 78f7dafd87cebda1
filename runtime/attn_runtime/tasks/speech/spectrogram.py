"""Whisper's log-mel spectrogram."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attn_runtime.arrays import Array
from attn_runtime.bundle.transcription import Speech

TOP_HERTZ = 8000.0
FLOOR, DECADES = 1e-10, 8.0  # of power: the least, and the range that is kept below the loudest
_FRAMES_AT_ONCE = 256  # these stay in the processor's cache
# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@lru_cache(maxsize=4)
def _filters(rate: int, fft_length: int, bins: int) -> tuple[Array, Array, Array]:
    """Triangles of equal area, end to end: each tap's frequency and weight, and where each triangle starts.

    As a matrix they would be nearly all zeros, and BLAS would leave threads spinning beside the encoder.
    """
    mels = np.linspace(0, _KNEE_MELS + np.log(TOP_HERTZ / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    corners = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    )
    hertz = np.linspace(0, rate // 2, fft_length // 2 + 1)
    triangles = np.array(
        [
            np.interp(hertz, (low, middle, high), (0, 2 / (high - low), 0))
            for low, middle, high in sliding_window_view(corners, 3)
        ]
    )
    used = triangles > 0
    used[:, 0] |= ~used.any(1)  # a triangle that falls between two frequencies still needs a tap
    rows, taps = np.nonzero(used)
    return taps, triangles[used].astype(np.float32), np.searchsorted(rows, np.arange(bins))


def log_mel(settings: Speech, samples: Array) -> Array:
    """At most one window of samples -> [bins, frames], as if silence filled the rest of the window."""
    length, hop = settings.fft_length, settings.hop
    taps, weights, starts = _filters(settings.sample_rate, length, settings.bins)
    # Frames that hold only that silence are all at the floor, and need no transform.
    count = min(-(-(len(samples) + length // 2) // hop), settings.frames)
    padded = np.pad(samples, (0, min(2 * length, settings.window - len(samples))))
    frames = sliding_window_view(np.pad(padded, length // 2, "reflect"), length)[::hop][:count]
    taper = np.hanning(length + 1)[:-1].astype(np.float32)
    power = np.empty((count, settings.bins), np.float32)
    for start in range(0, count, _FRAMES_AT_ONCE):
        chosen = slice(start, start + _FRAMES_AT_ONCE)
        spectra = np.fft.rfft(frames[chosen] * taper)
        power[chosen] = np.add.reduceat((spectra.real**2 + spectra.imag**2)[:, taps] * weights, starts, 1)
    levels = np.log10(np.maximum(power, FLOOR))
    lowest = max(float(levels.max()) - DECADES, float(np.log10(FLOOR)))
    features = np.full((settings.bins, settings.frames), (lowest + 4) / 4, np.float32)
    features[:, :count] = (np.maximum(levels, lowest).T + 4) / 4
    return features
