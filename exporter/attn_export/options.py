"""Everything a user can ask of an export, checked before any heavy import."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from attn_export.boards.systems import BOARDS
from attn_runtime.errors import AttnError
from attn_runtime.interpreters.runtimes import FOR_FORMAT

DEFAULT_MIN_SNR = {"float32": 80.0, "fp16": 45.0, "int8": 25.0, "int4": 12.0, "integer-only": 20.0}
FLOAT_PRECISIONS = ("float32", "fp16")
TEXT_LENGTHS = (16, 32, 64, 128)
MAX_SCORE_BYTES = 1 << 30
STANDARD_HEADS, STANDARD_WIDTH, STANDARD_BATCH, STANDARD_LENGTH = 8, 512, 2, 10
MAX_LENGTH, MAX_LENGTHS, MAX_BATCH, MAX_WIDTH = 16_384, 16, 4_096, 8_192

type CustomObjects = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Options:
    """The keywords of `export`, named as the command line's flags are. docs/cli.md explains each."""

    format: str = "tflite"
    precision: str = "float32"
    out: str | os.PathLike[str] | None = None
    heads: int | None = None
    d_model: int | None = None
    batch: int | None = None
    seq_len: int | Sequence[int] | None = None
    seed: int = 0
    calibration: Any = None
    validation: Any = None
    label_column: str | None = None
    max_drop: float | None = None
    timing: bool = False
    layer: str | int | None = None
    padding_mask: bool = False
    causal: bool = False
    stream: bool | None = None
    attention_weights: bool = True
    min_snr: float | None = None
    activations: int | None = None
    target: str | None = None
    variants: bool = False
    keep_samples: bool = False
    custom_objects: CustomObjects = None
    standard_attention: bool = False
    labels: Sequence[str] | None = None
    pixel_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        _require_labels(self.labels)
        _require_range(self.pixel_range)
        _one_of("format", self.format, FOR_FORMAT)
        _one_of("precision", self.precision, DEFAULT_MIN_SNR)
        _within("--heads", self.heads, 1, MAX_WIDTH)
        _within("--d-model", self.d_model, 1, MAX_WIDTH)
        _within("--batch", self.batch, 1, MAX_BATCH)
        _within("--seed", self.seed, 0, 2**31 - 1)
        for length in self._given_lengths():
            _within("--seq-len", length, 1, MAX_LENGTH)
        if len(self.lengths) > MAX_LENGTHS:
            raise AttnError(f"--seq-len lists {len(self.lengths)} lengths; the limit is {MAX_LENGTHS}.")
        if self.heads and self.d_model:
            require_divisible(self.d_model, self.heads)
        if self.min_snr is not None and not (math.isfinite(self.min_snr) and self.min_snr > 0):
            raise AttnError(f"--min-snr is {self.min_snr}; expected a positive number of decibels.")
        self._require_validation()
        if self.target is not None:
            _one_of("--target", self.target, BOARDS)
        if (self.target or self.variants) and self.precision != "int8":
            raise AttnError("--target and --variants choose among int8 recipes. Add --int8, or drop them.")
        if self.activations not in (None, 8, 16):
            raise AttnError(f"--activations is {self.activations!r}; expected 8 or 16.")
        if self.activations and not self.is_integer_only:
            raise AttnError(
                "--activations sets the width of integer tensors. Add --integer-only, or drop it."
            )
        if self.is_integer_only and len(self.lengths) > 1:
            raise AttnError(
                "--integer-only takes one --seq-len. With a padding mask it accepts shorter inputs too."
            )
        if self.is_integer_only and self.stream:
            raise AttnError("--stream keeps its cache in float, so it cannot be --integer-only. Use --int8.")
        if self.is_integer_only and self.calibration is None:
            raise AttnError("--integer-only fixes every range in advance, so it needs --calibration data.")

    def _require_validation(self) -> None:
        most = self.max_drop
        if most is not None and not (isinstance(most, Real) and 0 <= most < math.inf):
            raise AttnError(f"--max-drop is {most!r}; expected a percentage of 0 or more, such as 0.5.")
        if self.validation is None and (most is not None or self.label_column):
            flag = "--label-column" if most is None else "--max-drop"
            raise AttnError(f"{flag} needs labelled data. Give it with --validation.")

    def _given_lengths(self) -> list[Any]:
        if isinstance(self.seq_len, list | tuple | range):
            return list(self.seq_len)
        return [] if self.seq_len is None else [self.seq_len]

    @property
    def is_quantized(self) -> bool:
        return self.precision not in FLOAT_PRECISIONS

    @property
    def is_integer_only(self) -> bool:
        return self.precision == "integer-only"

    @property
    def lengths(self) -> tuple[int, ...]:
        """The requested lengths in ascending order; empty if the source is to decide."""
        return tuple(sorted({int(length) for length in self._given_lengths()}))

    @property
    def layer_flags(self) -> list[str]:
        """The flags given that only mean something for a single layer."""
        flags = {"--padding-mask": self.padding_mask, "--causal": self.causal}
        return [flag for flag, given in flags.items() if given]

    def require_whole_model(self) -> None:
        sizes = {"--heads": self.heads, "--d-model": self.d_model}
        flags = [*self.layer_flags, *(flag for flag, size in sizes.items() if size)]
        if flags:
            raise AttnError(
                f"{flags[0]} describes a single layer, and the source is a whole model with its own sizes "
                "and masks. Leave the flag out, or pick a layer with --layer."
            )


def require_scores_fit(batch: int, heads: int, length: int) -> None:
    size = 4 * batch * heads * length**2
    if size > MAX_SCORE_BYTES:
        raise AttnError(
            f"batch {batch} x {heads} heads x length {length} needs "
            f"{size / 2**30:.1f} GiB of memory for one tensor "
            f"of attention scores; the limit is {MAX_SCORE_BYTES >> 30} GiB. "
            "Use a smaller --seq-len or --batch."
        )


def require_divisible(width: int, heads: int) -> None:
    if heads < 1 or width % heads:
        fitting = ", ".join(str(count) for count in range(1, 33) if width % count == 0)
        raise AttnError(f"{heads} heads do not divide the width {width}. Use a count that does: {fitting}.")


def _require_labels(labels: Any) -> None:
    if labels is not None and not (
        isinstance(labels, list | tuple) and labels and all(isinstance(one, str) and one for one in labels)
    ):
        raise AttnError(f"--labels is {labels!r:.80}; expected a list of names, none of them empty.")


def _require_range(ends: Any) -> None:
    is_pair = isinstance(ends, list | tuple) and len(ends) == 2
    if ends is not None and not (
        is_pair and all(isinstance(end, Real) and math.isfinite(end) for end in ends) and ends[0] < ends[1]
    ):
        raise AttnError(f"--pixel-range is {ends!r}; expected the values of black and white, such as 0,1.")


def _one_of(name: str, value: str, choices: Any) -> None:
    if value not in choices:
        raise AttnError(f"{name} is {value!r}; expected one of {', '.join(choices)}.")


def _within(flag: str, value: Any, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, Integral) and low <= int(value) <= high):
        raise AttnError(f"{flag} is {value!r}; expected a whole number from {low} to {high}.")
