"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding id, and its own classifier."""

from attn_export.sources.hub.blocks import Family
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families.bert import bert_style_stack
from attn_export.sources.hub.heads import TEXT_HEADS, text_head
from attn_export.sources.hub.stems import text_stem


def describe(checkpoint: Checkpoint, class_prefix: str = "Roberta") -> Family:
    stack = bert_style_stack(checkpoint)
    return Family(
        class_prefix,
        TEXT_HEADS,
        stack,
        lambda: text_stem(checkpoint, stack, padding_id=checkpoint.config.get("pad_token_id", 1)),
        lambda: text_head(checkpoint, stack.width, "classifier.dense", "tanh", "classifier.out_proj"),
    )
