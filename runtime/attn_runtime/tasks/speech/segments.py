"""Cut one window's tokens into timed pieces, and say where the next window starts."""

from __future__ import annotations

from typing import NamedTuple

from attn_runtime.tasks.speech.vad import CHUNK
from attn_runtime.tasks.speech.windows import LONG_PAUSE, MARGIN, Window

SLACK = MARGIN // 2  # how far Whisper's times and the detector's usually differ


class Piece(NamedTuple):
    start: int  # in samples of the window
    end: int
    tokens: list[int]


def timed_pieces(tokens: list[int], first_timestamp: int, window: Window) -> tuple[list[Piece], int]:
    """The pieces, and how many of the window's samples they settle."""
    pieces: list[Piece] = []
    start: int | None = None
    text: list[int] = []
    for token in tokens:
        time = (token - first_timestamp) * window.settings.tick
        if token < first_timestamp:
            text.append(token)
        elif start is None:
            start = time
        else:
            pieces.append(Piece(start, min(time, window.length), text))
            start, text = None, []
    if start is not None and text and not pieces:
        pieces.append(Piece(start, window.length, text))
    # Whatever starts after the audio has ended is invented.
    pieces = [piece for piece in pieces if piece.start < window.length]
    if not pieces:
        return [], window.length

    # Whisper may pass over a sentence, or stop early. The next window starts at the first that it left out.
    for count, (piece, following) in enumerate(zip(pieces, pieces[1:]), 1):
        resume = _unheard(window, piece.end, following.start)
        if resume is not None and window.has_speech(resume + MARGIN, following.start - MARGIN):
            return pieces[:count], resume
    end = pieces[-1].end
    if window.is_cut and (start is not None or window.length - end > LONG_PAUSE):
        return pieces, end  # the window ends within a sentence, so the next hears that whole
    if window.voice is None:
        return pieces, end if start is not None and text else window.length
    return pieces, _unheard(window, end, window.length) or window.length


def _unheard(window: Window, start: int, end: int) -> int | None:
    """Where to listen again, if a voice lies between these times, for which nothing was written.

    A segment's end is often timed too early. So a phrase that runs a little past it has been written whole.
    """
    before = 0
    for first, last in window.phrases:
        if first >= start - SLACK and last > start + SLACK and window.has_speech(first, min(last, end)):
            return max(first - MARGIN, (before + first) // 2, CHUNK)
        if first < start and window.has_speech(start + LONG_PAUSE, min(last, end)):
            return start
        before = last
    return None
