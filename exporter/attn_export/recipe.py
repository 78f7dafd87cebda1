"""Recipes: the few choices that decide a model file. They are data, and go into the manifest."""

from __future__ import annotations

from dataclasses import dataclass

from attn_export.options import DEFAULT_MIN_SNR, Options


@dataclass(frozen=True)
class Recipe:
    name: str
    precision: str
    min_snr: float
    rotation: int = 32  # input channels mixed together before rounding
    token_scales: bool = True  # one activation scale per token, or one for the whole input
    float_sites: tuple[str, ...] = ()

    @property
    def is_quantized(self) -> bool:
        return self.precision not in ("float32", "fp16")


def recipes_for(options: Options, one_scale_is_safe: bool) -> list[Recipe]:
    """The bundle's recipes, the default first."""
    min_snr = options.min_snr or DEFAULT_MIN_SNR[options.precision]
    token_scales = not (one_scale_is_safe and options.format == "onnx")
    default = Recipe(options.precision, options.precision, min_snr, token_scales=token_scales)
    if not options.variants:
        return [default]
    return [default, Recipe("float32", "float32", min_snr)]
