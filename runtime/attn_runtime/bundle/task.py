"""What a bundle is for, and how raw input becomes its arrays. `tasks/` acts on these descriptions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preprocessor:
    kind: str = field(init=False, default="arrays")
    stated: dict[str, Any] = field(default_factory=dict)  # the source's own settings, for people to read

    @property
    def packages(self) -> tuple[str, ...]:
        """What a device needs for it, besides numpy and an interpreter."""
        return ()


@dataclass(frozen=True)
class Text(Preprocessor):
    """Through the bundle's tokenizer.json."""

    kind: str = field(init=False, default="text")
    normal_form: str | None = None  # a Unicode form to apply first
    scheme: str = "tokenizers"  # whose format the file has; "keras" is a TextVectorization layer's settings
    pairs: str = "refused"  # two texts as one input: "refused", "allowed" or "expected"
    separator: int | None = None  # the id that ends a pair's first text, if the model takes segment ids

    @property
    def packages(self) -> tuple[str, ...]:
        return ("tokenizers",) if self.scheme == "tokenizers" else ()


@dataclass(frozen=True)
class Images(Preprocessor):
    """Resize, crop the centre to the model's input, then map each channel's 0 to 255 onto `low` to `high`."""

    kind: str = field(init=False, default="images")
    low: tuple[float, ...] = ()  # by channel; empty if the source does not say
    high: tuple[float, ...] = ()
    resize: tuple[int, ...] = ()  # height and width, or the shorter side alone, or nothing
    crop: bool = False
    resample: int = 2  # Pillow's number for the filter; this one is bilinear
    channels_first: bool = True

    @property
    def packages(self) -> tuple[str, ...]:
        return ("pillow",) if self.low else ()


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


@dataclass(frozen=True)
class Answering(Task):
    """The output is [batch, seq, 2]: each token's logits for starting and for ending the answer."""

    kind: str = field(init=False, default="answering")
