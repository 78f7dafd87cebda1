"""What a language model's bundle says about writing text."""

from __future__ import annotations

from dataclasses import dataclass, field

from attn_runtime.bundle.task import Task, Text


@dataclass(frozen=True)
class Prompts(Text):
    """Text, and lists of messages if there is a template that makes text of them."""

    kind: str = field(init=False, default="prompts")
    chat_template: str | None = None  # in Jinja; it is only ever rendered in a sandbox
    special_tokens: dict[str, str] = field(default_factory=dict)  # its variables, such as bos_token

    @property
    def packages(self) -> tuple[str, ...]:
        # Boards install these without their dependencies, so jinja2's is named too.
        return (*super().packages, "jinja2", "markupsafe") if self.chat_template else super().packages


@dataclass(frozen=True)
class Generation(Task):
    """The output is [batch, seq, vocabulary]: the logits of each position's next token."""

    kind: str = field(init=False, default="generation")
    start_token: int | None = None  # what stands for an empty prompt
    stop_tokens: tuple[int, ...] = ()
    sampling: dict[str, float] | None = None  # the checkpoint's own keywords for `generate`, if known
