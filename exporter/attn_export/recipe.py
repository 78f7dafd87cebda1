"""Recipes: the few choices that decide a model file. They are data, and go into the manifest."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attn_export.options import DEFAULT_MIN_SNR, Options


@dataclass(frozen=True)
class Recipe:
    name: str
    precision: str
    min_snr: float
    rotation: int = 16  # the fewest input channels mixed together before rounding
    limit_pairs: bool = False  # keep uint8 x int8 products from saturating on AVX2
    half_arithmetic: bool = False  # let XNNPACK do the float work in fp16 where the core can
    float_sites: tuple[str, ...] = ()

    @property
    def is_quantized(self) -> bool:
        return self.precision not in ("float32", "fp16")


def recipes_for(options: Options) -> list[Recipe]:
    """The candidates, best first. docs/precision.md has the evidence for each choice."""
    precision, is_onnx = options.precision, options.format == "onnx"
    plain = Recipe(
        precision,
        precision,
        options.min_snr or DEFAULT_MIN_SNR[precision],
        rotation=32 if precision == "int4" else 16,
        limit_pairs=is_onnx and precision != "int4" and options.target != "pi5",
    )
    half = replace(plain, name="int8-half", half_arithmetic=True)
    candidates = [plain] if is_onnx else [half, plain] if options.target == "pi5" else [plain, half]
    return [*candidates, Recipe("float32", "float32", plain.min_snr)]
