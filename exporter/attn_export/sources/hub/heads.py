"""What follows the last block: pooling, a classifier, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.sources.hub.blocks import Head, dense
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.settings.sentence import Pooling, pooling_of
from attn_runtime.bundle.signature import BATCH, SEQ, TensorSpec
from attn_runtime.bundle.task import Answering, Classification, Embedding

# The first two are for training. Nobody deploys those, so such a checkpoint gives its encoder.
TEXT_HEADS = ("MaskedLM", "PreTraining", "SequenceClassification", "TokenClassification", "QuestionAnswering")
_SCORING = {"regression": "none", "multi_label_classification": "sigmoid"}


def hidden_states(tokens: int | str, width: int) -> Head:
    spec = TensorSpec("last_hidden_state", "float32", (BATCH, tokens, width))
    return Head((spec,), [], lambda x, keep: {spec.name: x})


def classifier(
    checkpoint: Checkpoint, layers: list[Any], pool: Callable[[Tensor], Tensor] | None = None
) -> Head:
    """Dense layers over the first token, or over what `pool` makes of all tokens."""

    def run(x: Tensor, keep: Tensor | None) -> Tensors:
        x = pool(x) if pool else x[:, 0]
        for layer in layers:
            x = layer(x)
        return {"logits": x}

    count, per_token = layers[-1].units, checkpoint.head == "TokenClassification"
    scoring = _SCORING.get(
        checkpoint.config.get("problem_type") or "", "sigmoid" if count == 1 else "softmax"
    )
    spec = TensorSpec("logits", "float32", (BATCH, SEQ, count) if per_token else (BATCH, count))
    return Head(
        (spec,), layers, run, Classification("logits", checkpoint.labels(count), scoring=scoring), not pool
    )


def text_head(
    checkpoint: Checkpoint, width: int, pooler: str, activation: str, scorer: str = "classifier"
) -> Head:
    """`pooler`, `activation` and `scorer` make up the family's head for whole sequences."""
    if pooling := pooling_of(checkpoint):
        # sentence-transformers loads the bare encoder, whatever head the checkpoint was trained with.
        heads = (f"{pooler}.", "classifier.", "qa_outputs.")
        checkpoint.tensors.unread -= {name for name in checkpoint.tensors.unread if name.startswith(heads)}
        return _sentence_embedding(pooling, width)
    if checkpoint.head == "SequenceClassification":
        layers = [
            dense(checkpoint, pooler, "pooler", width, activation),
            dense(checkpoint, scorer, "classifier", width),
        ]
        return classifier(checkpoint, layers)
    if checkpoint.head == "TokenClassification":
        return classifier(checkpoint, [dense(checkpoint, "classifier", "classifier", width)], lambda x: x)
    if checkpoint.head == "QuestionAnswering":
        spans = dense(checkpoint, "qa_outputs", "spans", width, outputs=2)
        spec = TensorSpec("logits", "float32", (BATCH, SEQ, 2))
        return Head((spec,), [spans], lambda x, keep: {spec.name: spans(x)}, Answering(spec.name))
    return hidden_states(SEQ, width)


def _sentence_embedding(pooling: Pooling, width: int) -> Head:
    mode, kept = pooling.mode, min(pooling.width or width, width)

    def run(x: Tensor, keep: Tensor) -> Tensors:
        real = tf.cast(keep, tf.float32)
        if mode == "mean":
            shares = real / tf.maximum(tf.reduce_sum(real, 1, keepdims=True), 1.0)
            pooled = tf.matmul(shares[:, None], x)[:, 0]
        else:
            pooled = x[:, 0] if mode == "cls" else tf.reduce_max(x + (real[..., None] - 1) * 1e9, 1)
        pooled = tf.math.l2_normalize(pooled, -1) if pooling.normalize else pooled
        return {"embedding": pooled[:, :kept] if kept < width else pooled}

    spec = TensorSpec("embedding", "float32", (BATCH, kept))
    return Head((spec,), [], run, Embedding(spec.name), first_token_only=mode == "cls")
