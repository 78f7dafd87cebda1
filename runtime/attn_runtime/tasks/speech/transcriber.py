"""From a recording to its timed text, window by window."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from attn_runtime.bundle.manifest import TOKENIZER_FILE
from attn_runtime.bundle.task import Audio
from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.errors import AttnError
from attn_runtime.runner import Runner
from attn_runtime.tasks.items import Progress
from attn_runtime.tasks.speech.audio import blocks_of
from attn_runtime.tasks.speech.decoding import ENGLISH
from attn_runtime.tasks.speech.window_decoder import WindowDecoder
from attn_runtime.tasks.speech.windows import Recording
from attn_runtime.tasks.tokenizer import Tokenizer


@dataclass(frozen=True)
class Segment:
    start: float  # in seconds
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None  # the one spoken; None if it was to be detected and nobody spoke
    segments: list[Segment]
    notes: list[str] = field(default_factory=list)  # on whatever could not be read, or was not written


class Transcriber:
    def __init__(self, runner: Runner) -> None:
        task, settings = runner.task, runner.task.preprocessor
        if isinstance(settings, Audio):
            raise AttnError(
                "this bundle holds only Whisper's encoder, and `transcribe` needs the decoder too. Export it "
                "again without --no-stream, from a checkpoint that has its decoder, its tokenizer and its "
                "generation_config.json."
            )
        if not (isinstance(task, Transcription) and isinstance(settings, Speech)):
            raise AttnError(
                f"`transcribe` does not suit this bundle, whose task is {task.kind}. "
                "Export a Whisper checkpoint, such as openai/whisper-tiny."
            )
        self._runner, self._task, self._settings = runner, task, settings

    def transcribe(
        self,
        audio: Any,
        sample_rate: float | None,
        language: str | None,
        translate: bool | None,
        timestamps: bool | None,
        vad: bool,
        progress: Progress,
    ) -> Transcript:
        """`Model.transcribe` explains the arguments."""
        task, settings = self._task, self._settings
        translate = task.translates if translate is None else translate
        timestamps = task.timestamps if timestamps is None else timestamps
        language, rate = _chosen_language(task, language, translate), settings.sample_rate
        decoder = WindowDecoder(self._runner.stream, task, language, translate, timestamps)
        texts: list[str] = []
        segments: list[Segment] = []
        notes: list[str] = []
        with closing(blocks_of(audio, rate, sample_rate, notes)) as blocks:
            recording = Recording(settings, blocks, notes, progress, vad)
            while window := recording.next_window():
                pieces, settled = decoder.transcribe(window, notes)
                for piece in pieces:
                    if (text := self._tokenizer.decode(piece.tokens)).strip():
                        if texts and not timestamps and text[0].isascii() and not text[0].isspace():
                            text = f" {text}"  # a tuned model may start each window without a space
                        texts.append(text)  # with its leading space, in languages that have spaces
                        done = segments[-1].end if segments else 0.0  # a window may start before that
                        start, end = (max((window.start + time) / rate, done) for time in piece[:2])
                        segments.append(Segment(start, end, text.strip()))
                recording.skip(settled)
        return Transcript("".join(texts).strip(), decoder.language if texts else language, segments, notes)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._runner.bundle.read(TOKENIZER_FILE).decode())


def _chosen_language(task: Transcription, given: Any, translate: bool) -> str | None:
    if translate and task.translate is None:
        raise AttnError(
            "this checkpoint cannot translate. Export a multilingual one, such as openai/whisper-tiny."
        )
    if given is None:
        return task.language if task.languages else ENGLISH
    known = sorted(task.languages) or [ENGLISH]
    code = str(given).lower().replace("_", "-").partition("-")[0]  # en-GB is en
    if code not in known:
        raise AttnError(
            f"the language is {given!r}; this checkpoint knows {', '.join(known)}. "
            "Give one of those codes, or leave the language out."
        )
    return code
