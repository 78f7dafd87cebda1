"""BERT, which includes MiniLM and E5. Its relatives borrow the parts that they share with it."""

from collections.abc import Sequence

from attn_export.sources.hub.architecture import (
    MLP,
    Attention,
    Block,
    Classifier,
    Dense,
    Encoder,
    LayerNorm,
    Norm,
    Residual,
    TokenEmbeddings,
    alike,
    denses,
)
from attn_export.sources.hub.checkpoint import Checkpoint, Family

# Nobody deploys the heads for pre-training, so a checkpoint with one gives its hidden states.
HEADS = ("MaskedLM", "PreTraining", "SequenceClassification", "TokenClassification", "QuestionAnswering")
# Index buffers, and what only pre-training or another head reads.
UNUSED = (
    r"embeddings\.(position_ids|token_type_ids)$|pooler\.dense\.(weight|bias)$"
    r"|cls\.(predictions|seq_relationship)\.|lm_head\."
)
OLD_NORM_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


def classes(prefix: str, heads: Sequence[str] = HEADS) -> tuple[str, ...]:
    return (f"{prefix}Model", *(f"{prefix}For{head}" for head in heads))


def embeddings(epsilon: float, padding_id: int | None = None) -> TokenEmbeddings:
    return TokenEmbeddings(
        "embeddings.word_embeddings.weight",
        LayerNorm("embeddings.LayerNorm", epsilon),
        "embeddings.position_embeddings.weight",
        "embeddings.token_type_embeddings.weight",
        padding_id,
    )


def blocks(checkpoint: Checkpoint, epsilon: float) -> list[Block]:
    count, _, heads, depth = checkpoint.sizes()
    names = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    mlp = MLP(denses("intermediate.dense", "output.dense"), checkpoint.activation("hidden_act", "gelu"))
    return alike(
        "encoder.layer",
        count,
        Residual(
            Attention(denses(*names), heads, depth), sum_norm=LayerNorm("attention.output.LayerNorm", epsilon)
        ),
        Residual(mlp, sum_norm=LayerNorm("output.LayerNorm", epsilon)),
    )


def classifier(
    checkpoint: Checkpoint,
    for_sequences: Classifier,
    before: Sequence[Dense | Norm] = (),
    spans: str = "qa_outputs",
) -> Classifier | None:
    """The head that the checkpoint's class has. `before` precedes those that label each token."""
    return {
        "SequenceClassification": for_sequences,
        "TokenClassification": Classifier((*before, Dense("classifier")), None),
        "QuestionAnswering": Classifier((*before, Dense(spans)), None, finds_spans=True),
    }.get(checkpoint.head)


def describe(checkpoint: Checkpoint) -> Encoder:
    epsilon = checkpoint.number("layer_norm_eps", 1e-12)
    pooled = Classifier((Dense("pooler.dense", activation="tanh"), Dense("classifier")))
    return Encoder(
        checkpoint.size("hidden_size"),
        embeddings(epsilon),
        blocks(checkpoint, epsilon),
        classifier=classifier(checkpoint, pooled),
    )


FAMILY = Family(
    describe,
    classes("Bert"),
    tokenizer="BertTokenizer",
    renames={r"^bert\.": ""} | OLD_NORM_NAMES,
    unused=UNUSED,
)
