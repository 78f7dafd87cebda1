"""MPNet: RoBERTa's embeddings and heads, with a learned score for each distance from a query to a key."""

import numpy as np

from attn_export.sources.hub.architecture import MLP, Attention, Encoder, LayerNorm, Residual, alike, denses
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import bert, roberta
from attn_runtime.arrays import Array

BUCKETS, FARTHEST = 32, 128  # every greater distance shares the last bucket


def _buckets(offsets: Array) -> Array:
    """T5's: half for each direction, of which half are exact and half are spaced by logarithm."""
    size, exact = np.abs(offsets), BUCKETS // 4
    steps = np.log2(np.maximum(size, exact) / exact) / np.log2(FARTHEST / exact) * exact
    return (offsets > 0) * 2 * exact + np.where(
        size < exact, size, np.minimum(exact + steps.astype(int), 2 * exact - 1)
    )


def describe(checkpoint: Checkpoint) -> Encoder:
    count, width, heads, depth = checkpoint.sizes()
    epsilon = checkpoint.number("layer_norm_eps", 1e-12)
    bias = "encoder.relative_attention_bias.weight", _buckets(np.arange(-FARTHEST, FARTHEST + 1))
    attention = Attention(denses(*(f"attention.attn.{one}" for one in "qkvo")), heads, depth, bias=bias)
    mlp = MLP(denses("intermediate.dense", "output.dense"), checkpoint.activation("hidden_act", "gelu"))
    blocks = alike(
        "encoder.layer",
        count,
        Residual(attention, sum_norm=LayerNorm("attention.LayerNorm", epsilon)),
        Residual(mlp, sum_norm=LayerNorm("output.LayerNorm", epsilon)),
    )
    classifier = bert.classifier(checkpoint, roberta.FOR_SEQUENCES)
    return Encoder(width, bert.embeddings(epsilon, padding_id=1), blocks, classifier=classifier)


FAMILY = Family(
    describe,
    bert.classes("MPNet"),
    fixed={"relative_attention_num_buckets": BUCKETS},
    tokenizer="MPNetTokenizer",
    renames={r"^mpnet\.": ""},
    unused=bert.UNUSED,
)
