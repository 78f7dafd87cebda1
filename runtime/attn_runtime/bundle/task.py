"""What a bundle is for, and how raw input becomes its arrays. `tasks/` acts on these descriptions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preprocessor:
    kind: str = field(init=False, default="arrays")
    stated: dict[str, Any] = field(default_factory=dict)  # the source's own settings, for people to read


@dataclass(frozen=True)
class Text(Preprocessor):
    """Through the bundle's tokenizer.json."""

    kind: str = field(init=False, default="text")
    normal_form: str | None = None  # a Unicode form to apply first
    scheme: str = "tokenizers"  # whose format the file has; "keras" is a TextVectorization layer's settings


@dataclass(frozen=True)
class Images(Preprocessor):
    kind: str = field(init=False, default="images")


@dataclass(frozen=True)
class Audio(Preprocessor):
    kind: str = field(init=False, default="audio")


@dataclass(frozen=True)
class Task:
    """Arrays in, arrays out. The subclasses say what one output means."""

    kind: str = field(init=False, default="features")
    output: str | None = None
    labels: tuple[str, ...] = ()
    preprocessor: Preprocessor = field(default_factory=Preprocessor)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return self.preprocessor.stated


@dataclass(frozen=True)
class Embedding(Task):
    kind: str = field(init=False, default="embedding")


@dataclass(frozen=True)
class Classification(Task):
    kind: str = field(init=False, default="classification")
    scoring: str = "softmax"  # what makes scores of the output: "softmax", "sigmoid" or "none"


PREPROCESSORS = {kind.kind: kind for kind in (Preprocessor, Text, Images, Audio)}
TASKS = {kind.kind: kind for kind in (Task, Embedding, Classification)}
