"""Cut one window's tokens into timed pieces, and say where the next window starts."""

from __future__ import annotations

from typing import NamedTuple

from attn_runtime.bundle.transcription import Speech
from attn_runtime.tasks.speech.activity import first_sound
from attn_runtime.tasks.speech.windows import MARGIN_SECONDS, Window


class Piece(NamedTuple):
    start: int  # in samples of the recording
    end: int
    tokens: list[int]


def pieces_of(
    tokens: list[int], first_timestamp: int, settings: Speech, window: Window
) -> tuple[list[Piece], int]:
    """The pieces, and how many of the window's samples they settle."""
    spans: list[tuple[int, int, list[int]]] = []
    start: int | None = None
    text: list[int] = []
    for token in tokens:
        time = (token - first_timestamp) * settings.tick
        if token < first_timestamp:
            text.append(token)
        elif start is None:
            start = time
        else:
            spans.append((start, time, text))
            start, text = None, []

    settled = window.length
    if start is not None and spans:
        settled = min(spans[-1][1], settled)  # the window ends within a segment, so the next hears it whole
    elif start is not None and text:
        spans.append((start, window.length, text))
    elif spans and not window.is_last:
        # The model passes over a sentence of which it hears only the start.
        end = spans[-1][1]
        later = (end + int(MARGIN_SECONDS * settings.sample_rate)) // settings.hop
        if (frame := first_sound(window.features[0, :, later:])) is not None:
            settled = end + frame * settings.hop
    # Whatever starts after the audio has ended is invented.
    pieces = [
        Piece(window.start + start, window.start + min(end, window.length), text)
        for start, end, text in spans
        if start < window.length
    ]
    return pieces, settled
