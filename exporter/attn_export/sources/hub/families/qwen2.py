"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from dataclasses import replace

from attn_export.sources.hub.architecture import Decoder, denses
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families import llama
from attn_export.sources.hub.settings.config import FULL


def describe(checkpoint: Checkpoint) -> Decoder:
    checkpoint.require(layer_types=[FULL] * checkpoint.block_count())
    projections = (*denses(*llama.ATTENTION[:3]), *denses(llama.ATTENTION[3], bias=False))
    return llama.decoder(checkpoint, replace(llama.attention(checkpoint), projections=projections))


FAMILY = replace(
    llama.FAMILY,
    describe=describe,
    classes=("Qwen2ForCausalLM",),
    options=f"{llama.OPTIONS} layer_types max_window_layers sliding_window",
    fixed=llama.FIXED | {"use_mrope": False, "use_sliding_window": False},
    has_own_tokenizer=True,
)
