"""Gemma 3 for text: mostly sliding-window attention, and a norm on both sides of every branch."""

from attn_export.quantize.weights import Span
from attn_export.sources.hub.architecture import MLP, Attention, Block, Decoder, Residual, RMSNorm, denses
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import llama
from attn_export.sources.hub.settings.config import FULL, SLIDING, layer_types
from attn_export.sources.hub.settings.rotary import frequencies_of

OPTIONS = f"""
    {llama.OPTIONS} attention_bias cache_implementation final_logit_softcapping hidden_activation layer_types
    query_pre_attn_scalar rope_local_base_freq sliding_window sliding_window_pattern
"""


def describe(checkpoint: Checkpoint) -> Decoder:
    count, width = checkpoint.block_count(), checkpoint.size("hidden_size")
    heads, depth = checkpoint.size("num_attention_heads"), checkpoint.size("head_dim", 256)
    epsilon, every = checkpoint.number("rms_norm_eps", 1e-6), checkpoint.size("sliding_window_pattern", 6)
    windows = {FULL: Span(), SLIDING: Span(checkpoint.size("sliding_window", 4096) - 1)}
    frequencies = {
        FULL: frequencies_of(checkpoint, depth, "rope_theta", 1_000_000, FULL),
        SLIDING: frequencies_of(checkpoint, depth, "rope_local_base_freq", 10_000, SLIDING, is_scaled=False),
    }
    activation = checkpoint.activation("hidden_activation", "gelu_pytorch_tanh")
    mlp = MLP(
        denses(*llama.GATED, bias=False),
        activation,
        is_gated=True,
        inner=checkpoint.size("intermediate_size", 9216),
    )

    def norm(name: str) -> RMSNorm:
        return RMSNorm(name, epsilon, offset=1)

    def block(index: int, kind: str) -> Block:
        attention = Attention(
            denses(*llama.ATTENTION, bias=checkpoint.flag("attention_bias")),
            heads,
            depth,
            checkpoint.key_heads(heads, 4),
            windows[kind],
            frequencies[kind],
            norms=(norm("self_attn.q_norm"), norm("self_attn.k_norm")),
            scale=checkpoint.number("query_pre_attn_scalar", 256) ** -0.5,
        )
        residuals = (
            Residual(attention, norm("input_layernorm"), norm("post_attention_layernorm")),
            Residual(mlp, norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")),
        )
        return Block(f"layers.{index}.", residuals)

    kinds = layer_types(checkpoint, [SLIDING if (index + 1) % every else FULL for index in range(count)])
    is_capped = checkpoint.config.get("final_logit_softcapping") is not None
    return Decoder(
        width,
        checkpoint.size("max_position_embeddings"),
        "embed_tokens.weight",
        [block(index, kind) for index, kind in enumerate(kinds)],
        norm("norm"),
        checkpoint.flag("tie_word_embeddings", True),
        word_scale=width**0.5,
        logit_cap=checkpoint.number("final_logit_softcapping") if is_capped else None,
    )


FAMILY = Family(
    describe,
    ("Gemma3ForCausalLM",),
    options=OPTIONS,
    fixed={"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    tokenizer="GemmaTokenizer",
    renames=llama.RENAMES,
    unused=llama.UNUSED,
)
