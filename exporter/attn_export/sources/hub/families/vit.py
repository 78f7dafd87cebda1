"""The Vision Transformer."""

from attn_export.sources.hub.blocks import BlockNames, Family, Head, dense
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families.bert import bert_style_stack
from attn_export.sources.hub.heads import classifier, hidden_states
from attn_export.sources.hub.stems import image_stem

ATTENTION = (
    "attention.attention.query",
    "attention.attention.key",
    "attention.attention.value",
    "attention.output.dense",
)
_NAMES = BlockNames(
    "encoder.layer.{}.",
    ATTENTION,
    ("layernorm_before", "layernorm_after"),
    ("intermediate.dense", "output.dense"),
    pre_norm=True,
)


def describe(checkpoint: Checkpoint) -> Family:
    stack, size = bert_style_stack(checkpoint, _NAMES), checkpoint.size("image_size")

    def head() -> Head:
        if checkpoint.head == "ImageClassification":
            return classifier(checkpoint, [dense(checkpoint, "classifier", "classifier", stack.width)])
        return hidden_states(checkpoint, (size // checkpoint.size("patch_size")) ** 2 + 1, stack.width)

    return Family(
        stack, lambda: image_stem(checkpoint, stack, size, lambda stored, side: stored), head, "layernorm"
    )
