"""Move through a recording of any length, one window of the model at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.transcription import Speech
from attn_runtime.tasks.items import Progress
from attn_runtime.tasks.speech.activity import first_sound
from attn_runtime.tasks.speech.spectrogram import log_mel

MARGIN_SECONDS = 0.5  # kept before a sound, whose start may be too soft to notice
LONG_PAUSE = 3  # margins; Whisper cannot time a first word that comes later


class Window(NamedTuple):
    start: int  # in samples, like the length
    length: int
    is_last: bool
    features: Array  # [1, bins, frames]


class Recording:
    def __init__(self, settings: Speech, blocks: Iterator[Array], progress: Progress = None) -> None:
        """`progress` is told of each few whole seconds that are left behind."""
        self._settings, self._blocks, self._progress = settings, blocks, progress
        self._position = 0
        self._ahead: Array = np.zeros(0, np.float32)

    def next_window(self) -> Window | None:
        """The window at the next sound, or None if there is no more. Only `skip` moves past a sound."""
        settings = self._settings
        margin = min(int(MARGIN_SECONDS * settings.sample_rate), settings.window // 4)
        margin -= margin % settings.tick
        while len(samples := self._peek()):
            is_last, features = len(self._ahead) <= settings.window, log_mel(settings, samples)
            frame = first_sound(features[:, : len(samples) // settings.hop])
            if frame is None:
                self.skip(len(samples) - margin * (not is_last))
            elif frame * settings.hop > LONG_PAUSE * margin > 0:
                self.skip(frame * settings.hop - margin)
            else:
                return Window(self._position, len(samples), is_last, features[None])
        return None

    def skip(self, samples: int) -> None:
        rate, before = self._settings.sample_rate, self._position
        self._position, self._ahead = before + samples, self._ahead[samples:]
        if self._progress and (seconds := self._position // rate - before // rate):
            self._progress(seconds)

    def _peek(self) -> Array:
        """Read a little more than a window, which shows whether it is the last."""
        parts, window = [self._ahead], self._settings.window
        count = len(self._ahead)
        while count <= window and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            count += len(block)
        self._ahead = np.concatenate(parts)
        return self._ahead[:window]
