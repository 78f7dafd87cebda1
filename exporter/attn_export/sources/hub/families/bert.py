"""BERT, which includes MiniLM and E5."""

from attn_export.sources.hub.blocks import BlockNames, Family, Stack
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.heads import text_head
from attn_export.sources.hub.stems import text_stem

_NAMES = BlockNames(
    "encoder.layer.{}.",
    ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    ("attention.output.LayerNorm", "output.LayerNorm"),
    ("intermediate.dense", "output.dense"),
    pre_norm=False,
)


def bert_style_stack(checkpoint: Checkpoint, names: BlockNames = _NAMES, epsilon: float = 1e-12) -> Stack:
    """Most families name their sizes as BERT's config does."""
    checkpoint.require(
        position_embedding_type="absolute", is_decoder=False, add_cross_attention=False, pruned_heads={}
    )
    sizes = map(checkpoint.size, ("num_hidden_layers", "num_attention_heads", "hidden_size"))
    count, heads, width = sizes
    config = checkpoint.config
    return Stack(
        names, count, heads, width, config.get("hidden_act", "gelu"), config.get("layer_norm_eps", epsilon)
    )


def describe(checkpoint: Checkpoint) -> Family:
    stack = bert_style_stack(checkpoint)
    return Family(
        stack,
        lambda: text_stem(checkpoint, stack),
        lambda: text_head(checkpoint, stack.width, "pooler.dense", "tanh"),
    )
