"""Decode one recording's windows, and retry in shorter parts where the model loops or writes nothing."""

from __future__ import annotations

from collections.abc import Callable

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.transcription import Transcription
from attn_runtime.streams.stream import Stream
from attn_runtime.tasks.speech.decoding import FEATURES, LOOP_TOKENS, MAX_LOOPS, Decoded, decode
from attn_runtime.tasks.speech.segments import Piece, timed_pieces
from attn_runtime.tasks.speech.windows import Window

CERTAIN = 0.8  # a language this probable, in a window with speech, holds for the rest of the recording
TOKENS_A_SECOND = 10  # nobody repeats a word faster


class WindowDecoder:
    def __init__(
        self,
        open_stream: Callable[[Arrays], Stream],
        task: Transcription,
        language: str | None,
        translate: bool,
        timestamps: bool,
    ) -> None:
        self._open_stream, self._task = open_stream, task
        self._translate, self._timestamps = translate, timestamps
        self._stream: Stream | None = None
        self.language, self._certainty = language, float(language is not None)

    def transcribe(self, window: Window, notes: list[str]) -> tuple[list[Piece], int]:
        """What is said in the window, and how many of its samples that settles."""
        if window.is_cut and not self._timestamps:
            window = window.until_quietest()
        while True:
            # A loop, or a lack of room, would cost the speech after it. So the window is decoded in parts.
            part = window.first_part()
            decoded = self._decode(window, is_final=part is None)
            has_speech = window.has_speech(0, window.length)
            pieces, settled = self._pieces(decoded, window)
            if not (has_speech or decoded.is_speech):
                notes.append(f"{_span(window, window.length)} the model took the sound for no speech.")
                return [], window.length
            is_written = any(piece.tokens for piece in pieces)
            if part is None or (decoded.is_whole and (is_written or not has_speech)):
                break
            window = part

        if is_written:
            # A noise, or a word or two, says little of the language.
            certainty = decoded.certainty if has_speech or window.voice is None else 0
            if certainty >= self._certainty:
                self.language, self._certainty = decoded.language, certainty
        if not decoded.is_whole or (has_speech and not is_written):
            fault = "wrote nothing" if decoded.is_whole else "repeated itself or ran out of tokens"
            notes.append(f"{_span(window, settled)} the model {fault}, so words may be missing.")
        return pieces, settled

    def _decode(self, window: Window, is_final: bool) -> Decoded:
        if self._stream is None:
            self._stream = self._open_stream({FEATURES: window.features})
        else:
            self._stream.reset({FEATURES: window.features})
        # Within one phrase, as many repeats as fit may be what was said.
        fitting = TOKENS_A_SECOND * window.length // window.settings.sample_rate
        return decode(
            self._stream,
            self._task,
            self.language if self._certainty >= CERTAIN else None,
            self._translate,
            self._timestamps,
            loop_tokens=max(fitting, LOOP_TOKENS) if is_final else LOOP_TOKENS,
            max_loops=MAX_LOOPS if is_final else 1,
        )

    def _pieces(self, decoded: Decoded, window: Window) -> tuple[list[Piece], int]:
        if self._timestamps:
            return timed_pieces(decoded.tokens, self._task.first_timestamp, window)
        phrases = window.phrases or [(0, window.length)]
        return [Piece(phrases[0][0], phrases[-1][1], decoded.tokens)], window.length


def _span(window: Window, length: int) -> str:
    start, end = ((window.start + time) / window.settings.sample_rate for time in (0, length))
    return f"From {start:.0f} to {end:.0f} s"
