"""Qwen3: Llama with a norm on each head of Q and of K, and heads that need not add up to the width."""

from dataclasses import replace

from attn_export.sources.hub.architecture import Decoder, RMSNorm
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families import llama
from attn_export.sources.hub.settings.config import FULL


def describe(checkpoint: Checkpoint) -> Decoder:
    checkpoint.require(layer_types=[FULL] * checkpoint.block_count())
    epsilon = checkpoint.number("rms_norm_eps", 1e-6)
    attention = llama.attention(checkpoint, checkpoint.flag("attention_bias"), depth=128)
    norms = RMSNorm("self_attn.q_norm", epsilon), RMSNorm("self_attn.k_norm", epsilon)
    return llama.decoder(checkpoint, replace(attention, norms=norms))


FAMILY = replace(
    llama.FAMILY,
    describe=describe,
    classes=("Qwen3ForCausalLM",),
    options=f"{llama.OPTIONS} attention_bias layer_types max_window_layers sliding_window",
    fixed=llama.FIXED | {"use_sliding_window": False},
    tokenizer="Qwen2Tokenizer",
)
