"""DistilBERT: BERT under other names, without segments."""

from attn_export.sources.hub.blocks import BlockNames, Family, Stack
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.heads import TEXT_HEADS, text_head
from attn_export.sources.hub.stems import text_stem

_NAMES = BlockNames(
    "transformer.layer.{}.",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
    ("sa_layer_norm", "output_layer_norm"),
    ("ffn.lin1", "ffn.lin2"),
    pre_norm=False,
)


def describe(checkpoint: Checkpoint) -> Family:
    count, heads, width = map(checkpoint.size, ("n_layers", "n_heads", "dim"))
    stack = Stack((_NAMES,), count, heads, width, checkpoint.config.get("activation", "gelu"), 1e-12)
    return Family(
        "DistilBert",
        TEXT_HEADS,
        stack,
        lambda: text_stem(checkpoint, stack),
        lambda: text_head(checkpoint, width, "pre_classifier", "relu"),
    )
