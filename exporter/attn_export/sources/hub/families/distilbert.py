"""DistilBERT: BERT under other names, without segments."""

from attn_export.sources.hub.architecture import (
    MLP,
    Attention,
    Classifier,
    Dense,
    Encoder,
    LayerNorm,
    Residual,
    alike,
    denses,
)
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import bert

EPSILON = 1e-12


def describe(checkpoint: Checkpoint) -> Encoder:
    count, width, heads, depth = checkpoint.sizes("n_layers", "dim", "n_heads")
    attention = Attention(denses(*(f"attention.{one}_lin" for one in ("q", "k", "v", "out"))), heads, depth)
    mlp = MLP(denses("ffn.lin1", "ffn.lin2"), checkpoint.activation("activation", "gelu"))
    blocks = alike(
        "transformer.layer",
        count,
        Residual(attention, sum_norm=LayerNorm("sa_layer_norm", EPSILON)),
        Residual(mlp, sum_norm=LayerNorm("output_layer_norm", EPSILON)),
    )
    pooled = Classifier((Dense("pre_classifier", activation="relu"), Dense("classifier")))
    return Encoder(width, bert.embeddings(EPSILON), blocks, classifier=bert.classifier(checkpoint, pooled))


FAMILY = Family(
    describe,
    bert.classes("DistilBert"),
    options="activation dim hidden_dim n_heads n_layers sinusoidal_pos_embds tie_weights_",
    tokenizer="BertTokenizer",
    renames={r"^distilbert\.": ""} | bert.OLD_NORM_NAMES,
    unused=rf"{bert.UNUSED}|vocab_(transform|layer_norm|projector)\.",
)
