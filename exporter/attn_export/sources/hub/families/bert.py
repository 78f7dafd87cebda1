"""BERT, which includes MiniLM and E5."""

from typing import Any

from attn_export.sources.hub.blocks import BlockNames, Family, Stack
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.heads import TEXT_HEADS, text_head
from attn_export.sources.hub.stems import text_stem

_NAMES = BlockNames(
    "encoder.layer.{}.",
    ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    ("attention.output.LayerNorm", "output.LayerNorm"),
    ("intermediate.dense", "output.dense"),
    pre_norm=False,
)


def bert_style_stack(
    checkpoint: Checkpoint, *spellings: BlockNames, epsilon: float = 1e-12, own_attention: Any = None
) -> Stack:
    """Most families name their sizes as BERT's config does."""
    sizes = map(checkpoint.size, ("num_hidden_layers", "num_attention_heads", "hidden_size"))
    count, heads, width = sizes
    activation, epsilon = (
        checkpoint.config.get("hidden_act", "gelu"),
        checkpoint.config.get("layer_norm_eps", epsilon),
    )
    return Stack(spellings or (_NAMES,), count, heads, width, activation, epsilon, own_attention)


def describe(checkpoint: Checkpoint) -> Family:
    stack = bert_style_stack(checkpoint)
    return Family(
        "Bert",
        TEXT_HEADS,
        stack,
        lambda: text_stem(checkpoint, stack),
        lambda: text_head(checkpoint, stack.width, "pooler.dense", "tanh"),
    )
