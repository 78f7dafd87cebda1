"""The Vision Transformer."""

from dataclasses import replace

from attn_export.sources.hub.blocks import BlockNames, Family, Head, dense
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families.bert import bert_style_stack
from attn_export.sources.hub.heads import classifier, hidden_states
from attn_export.sources.hub.settings.images import processing_of
from attn_export.sources.hub.stems import image_stem, patch_grid

ATTENTION = (
    "attention.attention.query",
    "attention.attention.key",
    "attention.attention.value",
    "attention.output.dense",
)
NEWER_ATTENTION = ("attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.o_proj")
_NAMES = BlockNames(
    "encoder.layer.{}.",
    ATTENTION,
    ("layernorm_before", "layernorm_after"),
    ("intermediate.dense", "output.dense"),
    pre_norm=True,
)
_NEWER_NAMES = replace(
    _NAMES, prefix="layers.{}.", attention=NEWER_ATTENTION, feed_forward=("mlp.fc1", "mlp.fc2")
)


def describe(checkpoint: Checkpoint) -> Family:
    stack, size = bert_style_stack(checkpoint, _NAMES, _NEWER_NAMES), checkpoint.sides("image_size")
    images, prepared_size = processing_of(checkpoint, "ViT")
    if prepared_size not in (None, size):
        raise checkpoint.unsupported(
            f"an image processor that gives {prepared_size} for a model of {size}", "equal sizes are"
        )
    rows, columns = patch_grid(checkpoint, size)

    def head() -> Head:
        if checkpoint.head == "ImageClassification":
            return classifier(checkpoint, [dense(checkpoint, "classifier", "classifier", stack.width)])
        return hidden_states(rows * columns + 1, stack.width)

    heads = ("MaskedImageModeling", "ImageClassification")
    return Family("ViT", heads, stack, lambda: image_stem(checkpoint, stack, images, size), head, "layernorm")
