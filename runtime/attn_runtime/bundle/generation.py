"""What a language model's bundle says about writing text."""

from __future__ import annotations

from dataclasses import dataclass, field

from attn_runtime.bundle.task import Task


@dataclass(frozen=True)
class Generation(Task):
    """The output is [batch, seq, vocabulary]: the logits of each position's next token."""

    kind: str = field(init=False, default="generation")
