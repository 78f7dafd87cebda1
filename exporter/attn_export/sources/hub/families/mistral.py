"""Mistral: Llama, perhaps with a sliding window."""

from dataclasses import replace

from attn_export.quantize.weights import Span
from attn_export.sources.hub.architecture import Decoder
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families import llama


def describe(checkpoint: Checkpoint) -> Decoder:
    attention = llama.attention(checkpoint)
    if checkpoint.config.get("sliding_window", "absent") is not None:
        attention = replace(attention, window=Span(checkpoint.size("sliding_window", 4096) - 1))
    return llama.decoder(checkpoint, attention)


FAMILY = replace(
    llama.FAMILY,
    describe=describe,
    classes=("MistralForCausalLM",),
    options=f"{llama.OPTIONS} sliding_window",
    has_own_tokenizer=True,
)
