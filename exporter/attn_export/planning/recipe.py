"""Recipes: the few choices that decide a model file. They are data, and go into the manifest."""

from dataclasses import dataclass, replace

from attn_export.options import DEFAULT_MIN_SNR, FLOAT_PRECISIONS, Options

CAREFUL_PRICE, WHOLE_MODEL_PRICE = 5e-5, 1e-3
# For a language model in int4. It allows a KL divergence of 0.25; llama.cpp's Q4_0 has 0.26 on SmolLM2-135M.
INT4_GENERATION_MIN_SNR = 18.0


@dataclass(frozen=True)
class Recipe:
    name: str
    precision: str
    min_snr: float
    rotation: int = 16  # the fewest input channels mixed together before rounding
    limit_pairs: bool = False  # keep uint8 x int8 products from saturating on AVX2
    symmetric: bool = False  # the format's per-token ranges are symmetric, so they waste some of int8's
    time_price: float = 0.0  # the relative error energy that is worth doubling a product's time to avoid
    half_arithmetic: bool = False  # let XNNPACK do the float work in fp16 where the core can
    # The sites that get a wider type than `precision`, to reach the threshold.
    int8_sites: tuple[str, ...] = ()
    float_sites: tuple[str, ...] = ()
    activations: int | None = None  # the one width of an integer-only file's tensors, if the user chose it

    @property
    def is_quantized(self) -> bool:
        return self.precision not in FLOAT_PRECISIONS

    def bits(self, site: str) -> int:
        return 4 if self.precision == "int4" and site not in self.int8_sites else 8


def float32_recipe(options: Options) -> Recipe:
    """A float32 file in another precision's place. It is held to float32's threshold all the same."""
    return Recipe("float32", "float32", max(options.min_snr or 0, DEFAULT_MIN_SNR["float32"]))


def candidates_for(options: Options, is_one_layer: bool, generates: bool = False) -> list[Recipe]:
    """The candidates, best first. docs/precision.md has the evidence for each choice."""
    precision, is_onnx = options.precision, options.format == "onnx"
    usual_snr = INT4_GENERATION_MIN_SNR if generates and precision == "int4" else DEFAULT_MIN_SNR[precision]
    # In a whole model the residual path dilutes each product's error, but a next token can turn on little.
    price = CAREFUL_PRICE if is_one_layer or generates else WHOLE_MODEL_PRICE
    plain = Recipe(
        precision,
        precision,
        options.min_snr or usual_snr,
        rotation=32 if precision == "int4" else 16,
        limit_pairs=is_onnx and options.target != "pi5",
        symmetric=is_onnx,
        time_price=price if precision == "int8" else 0,
        activations=options.activations,
    )
    half = replace(plain, name="int8-half", half_arithmetic=True)
    candidates = [plain] if is_onnx else [half, plain] if options.target == "pi5" else [plain, half]
    return [*candidates, float32_recipe(options)] if precision == "int8" else [plain]
