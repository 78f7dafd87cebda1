"""What follows an encoder's last block: pooling, a classifier, or nothing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.sources.hub.architecture import Classifier, Dense
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.modeling.layers import dense, norm, through
from attn_export.sources.hub.settings.sentence import Pooling
from attn_runtime.bundle.signature import BATCH, SEQ, TensorSpec
from attn_runtime.bundle.task import Answering, Classification, Embedding, Task

_SCORING = {"regression": "none", "multi_label_classification": "sigmoid"}


@dataclass(frozen=True)
class Head:
    """From the last block's output, and the mask, to the model's outputs."""

    outputs: tuple[TensorSpec, ...]
    layers: list[Any]
    run: Callable[[Tensor, Tensor | None], Tensors]
    task: Task = field(default_factory=Task)
    first_token_only: bool = False


def _pooled(mode: str | None, x: Tensor, mask: Tensor | None) -> Tensor:
    if mode is None or mode == "cls":
        return x if mode is None else x[:, 0]
    if mode == "cls_and_mean":
        return tf.concat([x[:, 0], tf.reduce_mean(x[:, 1:], 1)], -1)
    real = tf.cast(mask, tf.float32)
    if mode == "max":
        return tf.reduce_max(x + (real[..., None] - 1) * 1e9, 1)
    shares = real / tf.maximum(tf.reduce_sum(real, 1, keepdims=True), 1.0)
    return tf.matmul(shares[:, None], x)[:, 0]


def hidden_states(tokens: int | str, width: int, embeds_class_token: bool = False) -> Head:
    spec = TensorSpec("last_hidden_state", "float32", (BATCH, tokens, width))
    if not embeds_class_token:
        return Head((spec,), [], lambda x, mask: {spec.name: x})
    first = TensorSpec("embedding", "float32", (BATCH, width))
    return Head((first, spec), [], lambda x, mask: {first.name: x[:, 0], spec.name: x}, Embedding(first.name))


def classifier(checkpoint: Checkpoint, part: Classifier, width: int) -> Head:
    tensors, (*hidden, last) = checkpoint.tensors, part.layers
    width *= 2 if part.pooling == "cls_and_mean" else 1
    layers = [
        dense(tensors.linear(one, width, width), "pooler", one.activation)
        if isinstance(one, Dense)
        else norm(tensors, one, "head_norm", width, rank=2 if part.pooling else 3)
        for one in hidden
    ]
    assert isinstance(last, Dense)
    scorer = tensors.linear(last, width, 2 if part.finds_spans else None)
    layers.append(dense(scorer, "spans" if part.finds_spans else "classifier"))

    def run(x: Tensor, mask: Tensor | None) -> Tensors:
        return {"logits": through(layers, _pooled(part.pooling, x, mask))}

    count = scorer.outputs
    spec = TensorSpec("logits", "float32", (BATCH, count) if part.pooling else (BATCH, SEQ, count))
    scoring = _SCORING.get(
        checkpoint.config.get("problem_type") or "", "sigmoid" if count == 1 else "softmax"
    )
    task = (
        Answering("logits")
        if part.finds_spans
        else Classification("logits", checkpoint.labels(count), scoring=scoring)
    )
    return Head((spec,), layers, run, task, first_token_only=part.pooling == "cls")


def sentence_embedding(pooling: Pooling, width: int) -> Head:
    kept = min(pooling.width or width, width)

    def run(x: Tensor, mask: Tensor) -> Tensors:
        pooled = _pooled(pooling.mode, x, mask)
        pooled = tf.math.l2_normalize(pooled, -1) if pooling.normalize else pooled
        return {"embedding": pooled[:, :kept] if kept < width else pooled}

    spec = TensorSpec("embedding", "float32", (BATCH, kept))
    return Head((spec,), [], run, Embedding(spec.name), first_token_only=pooling.mode == "cls")
