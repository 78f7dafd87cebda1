"""Llama, which includes SmolLM2: rotary positions, grouped-query attention, RMSNorm and a gated MLP."""

from attn_export.quantize.weights import Span
from attn_export.sources.hub.architecture import MLP, Attention, Decoder, Residual, RMSNorm, alike, denses
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.settings.rotary import frequencies_of

# The families that are built like Llama share these.
OPTIONS = """
    head_dim is_decoder is_llama_config num_key_value_heads pretraining_tp rms_norm_eps rope_parameters
    rope_scaling rope_theta unsloth_fixed unsloth_version
"""
FIXED = {"partial_rotary_factor": 1, "rope_interleaved": False}
RENAMES, UNUSED = {r"^model\.": ""}, r".*\brotary_emb\.inv_freq$"
ATTENTION = tuple(f"self_attn.{letter}_proj" for letter in "qkvo")
GATED = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


def attention(checkpoint: Checkpoint, bias: bool = False, depth: int | None = None) -> Attention:
    """`depth` is the family's default, if that is not the width over the heads."""
    heads = checkpoint.size("num_attention_heads")
    depth = checkpoint.size("head_dim", depth or checkpoint.size("hidden_size") // heads)
    frequencies = frequencies_of(checkpoint, depth)
    return Attention(
        denses(*ATTENTION, bias=bias), heads, depth, checkpoint.key_heads(heads), Span(), frequencies
    )


def decoder(checkpoint: Checkpoint, attention: Attention, mlp_bias: bool = False) -> Decoder:
    epsilon = checkpoint.number("rms_norm_eps", 1e-6)
    activation, inner = (
        checkpoint.activation("hidden_act", "silu"),
        checkpoint.size("intermediate_size", 11008),
    )
    mlp = MLP(denses(*GATED, bias=mlp_bias), activation, is_gated=True, inner=inner)
    blocks = alike(
        "layers",
        checkpoint.block_count(),
        Residual(attention, RMSNorm("input_layernorm", epsilon)),
        Residual(mlp, RMSNorm("post_attention_layernorm", epsilon)),
    )
    width, context = checkpoint.size("hidden_size"), checkpoint.size("max_position_embeddings")
    is_tied = checkpoint.flag("tie_word_embeddings")
    return Decoder(width, context, "embed_tokens.weight", blocks, RMSNorm("norm", epsilon), is_tied)


def describe(checkpoint: Checkpoint) -> Decoder:
    return decoder(
        checkpoint, attention(checkpoint, checkpoint.flag("attention_bias")), checkpoint.flag("mlp_bias")
    )


FAMILY = Family(
    describe,
    ("LlamaForCausalLM",),
    f"{OPTIONS} attention_bias mlp_bias",
    FIXED,
    renames=RENAMES,
    unused=UNUSED,
)
