"""GPT-2: learned positions, LayerNorm, and kernels stored as [in, out]."""

from typing import Any

import keras

from attn_export.options import require_divisible
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.blocks import activation, filled
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.decoders.blocks import BlockWeights, Decoder, Sizes, table
from attn_export.sources.hub.settings.config import require_known_options

_OPTIONS = """
    attn_pdrop embd_pdrop is_decoder layer_norm_epsilon n_ctx n_embd n_head n_inner n_layer n_positions
    n_special predict_special_tokens reorder_and_upcast_attn resid_pdrop summary_activation
    summary_proj_to_labels summary_type summary_use_proj
"""


def describe(checkpoint: Checkpoint) -> Decoder:
    require_known_options(
        checkpoint, _OPTIONS.split(), scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False
    )
    blocks, width, heads, positions = map(checkpoint.size, ("n_layer", "n_embd", "n_head", "n_positions"))
    require_divisible(width, heads)
    inner = checkpoint.size("n_inner", 4 * width)
    epsilon = checkpoint.number("layer_norm_epsilon", checkpoint.config.get("layer_norm_epsilon", 1e-5))

    def norm(prefix: str, name: str) -> Any:
        weights = (checkpoint.tensors.get(f"{prefix}.{leaf}", width) for leaf in ("weight", "bias"))
        return filled(keras.layers.LayerNormalization(epsilon=epsilon, name=name), (1, 1, width), *weights)

    def linear(prefix: str, inputs: int, outputs: int) -> Linear:
        get = checkpoint.tensors.get
        return Linear(get(f"{prefix}.weight", inputs, outputs), get(f"{prefix}.bias", outputs))

    def block(index: int) -> BlockWeights:
        return BlockWeights(
            (norm(f"h.{index}.ln_1", "norm1"), norm(f"h.{index}.ln_2", "norm2")),
            linear(f"h.{index}.attn.c_attn", width, 3 * width),
            linear(f"h.{index}.attn.c_proj", width, width),
            linear(f"h.{index}.mlp.c_fc", width, inner),
            linear(f"h.{index}.mlp.c_proj", inner, width),
        )

    return Decoder(
        "GPT2LMHeadModel",
        Sizes(blocks, width, heads, heads, width // heads, positions),
        activation(checkpoint, checkpoint.config.get("activation_function", "gelu_new")),
        lambda: table(checkpoint, "wte.weight", width, is_tied_by_default=True),
        block,
        lambda: norm("ln_f", "final_norm"),
        buffers=r"h\.\d+\.attn\.(masked_)?bias$",
        positions=lambda: checkpoint.tensors.get("wpe.weight", positions, width),
    )
