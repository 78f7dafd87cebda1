"""What a speech recogniser's bundle says about its audio and its tokens."""

from __future__ import annotations

from dataclasses import dataclass, field

from attn_runtime.bundle.task import Preprocessor, Task


@dataclass(frozen=True)
class Speech(Preprocessor):
    kind: str = field(init=False, default="speech")


@dataclass(frozen=True)
class Transcription(Task):
    """The output is [batch, seq, vocabulary]: the logits of each position's next token."""

    kind: str = field(init=False, default="transcription")
