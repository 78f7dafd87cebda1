"""Tell silence and steady noise from what may be speech. Given those, Whisper invents words.

Speech rises and falls several times a second, however quiet it is. So the test is of change, not of level.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attn_runtime.arrays import Array
from attn_runtime.tasks.speech.spectrogram import DECIBELS

BANDS = 8
SMOOTHING, STRIDE, REACH = 10, 2, 100  # in frames, which Whisper has 100 of in a second
EDGE = 2  # frames that see where the recording was cut, which sounds like a click
RISE_DB = 6.0  # noise rises up to 5 dB by chance; speech under noise 10 dB louder than it, by 7


def first_sound(features: Array) -> int | None:
    """The first frame of a log-mel [bins, frames] at which a band is louder than both before and after."""
    inner = features[:, EDGE:-EDGE]
    if inner.shape[1] < SMOOTHING:
        return None
    bands = np.array([rows.mean(0) for rows in np.array_split(inner, min(BANDS, len(inner)))])
    levels = sliding_window_view(bands, SMOOTHING, 1)[:, ::STRIDE].mean(-1)  # [bands, steps]
    reach = REACH // STRIDE
    # The lowest level within reach on each side. A step or a fade has one on one side only.
    lows = sliding_window_view(np.pad(levels, [(0, 0), (reach, reach)], "edge"), reach + 1, 1).min(-1)
    # In a recording that short, though, it may be one word that was cut close.
    base = np.maximum if inner.shape[1] > REACH else np.minimum
    rises = levels - base(lows[:, :-reach], lows[:, reach:])
    found = np.flatnonzero(rises.max(0) * DECIBELS > RISE_DB)
    return EDGE + STRIDE * int(found[0]) if len(found) else None
