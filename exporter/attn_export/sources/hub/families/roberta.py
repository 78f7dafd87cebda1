"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding id, and its own classifier."""

from dataclasses import replace

from attn_export.sources.hub.architecture import Classifier, Dense, Encoder
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import bert

FOR_SEQUENCES = Classifier((Dense("classifier.dense", activation="tanh"), Dense("classifier.out_proj")))


def describe(checkpoint: Checkpoint) -> Encoder:
    epsilon = checkpoint.number("layer_norm_eps", 1e-12)
    return Encoder(
        checkpoint.size("hidden_size"),
        bert.embeddings(epsilon, padding_id=checkpoint.config.get("pad_token_id", 1)),
        bert.blocks(checkpoint, epsilon),
        classifier=bert.classifier(checkpoint, FOR_SEQUENCES),
    )


FAMILY = Family(
    describe,
    bert.classes("Roberta"),
    tokenizer="RobertaTokenizer",
    renames={r"^roberta\.": ""} | bert.OLD_NORM_NAMES,
    unused=bert.UNUSED,
)
XLM_FAMILY = replace(FAMILY, classes=bert.classes("XLMRoberta"), tokenizer="XLMRobertaTokenizer")
