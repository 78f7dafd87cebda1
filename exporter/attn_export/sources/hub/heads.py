"""What follows the last block: pooling, a classifier, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.sources.hub.blocks import Head, dense
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.bundle.signature import BATCH, SEQ, TensorSpec
from attn_runtime.bundle.task import Classification, Embedding

_HEADLESS = ("", "MaskedLM", "PreTraining", "MaskedImageModeling")  # training heads, which nobody deploys
_POOLING_FLAGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def hidden_states(checkpoint: Checkpoint, tokens: int | str, width: int) -> Head:
    if checkpoint.head not in (*_HEADLESS, "ConditionalGeneration"):
        raise checkpoint.unsupported(
            f"a {checkpoint.head} head", "classification heads and plain encoders are"
        )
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
    several = count == 1 or checkpoint.config.get("problem_type") == "multi_label_classification"
    task = Classification("logits", checkpoint.labels(count), scoring="sigmoid" if several else "softmax")
    spec = TensorSpec("logits", "float32", (BATCH, SEQ, count) if per_token else (BATCH, count))
    return Head((spec,), layers, run, task, not pool)


def text_head(
    checkpoint: Checkpoint, width: int, pooler: str, activation: str, scorer: str = "classifier"
) -> Head:
    """`pooler`, `activation` and `scorer` make up the family's head for whole sequences."""
    if checkpoint.head == "SequenceClassification":
        layers = [
            dense(checkpoint, pooler, "pooler", width, activation),
            dense(checkpoint, scorer, "classifier", width),
        ]
        return classifier(checkpoint, layers)
    if checkpoint.head == "TokenClassification":
        return classifier(checkpoint, [dense(checkpoint, "classifier", "classifier", width)], lambda x: x)
    if checkpoint.json("modules.json"):
        return _sentence_embedding(checkpoint, width)
    return hidden_states(checkpoint, SEQ, width)


def _pooling_mode(checkpoint: Checkpoint, folder: str) -> str:
    config = checkpoint.json(f"{folder}/config.json") or {}
    flags = [
        key.removeprefix("pooling_mode_")
        for key, on in config.items()
        if key.startswith("pooling_mode_") and on
    ]
    modes = (
        [config["pooling_mode"]]
        if config.get("pooling_mode")
        else [_POOLING_FLAGS.get(one, one) for one in flags]
    )
    if len(modes) != 1 or modes[0] not in _POOLING_FLAGS.values():
        raise checkpoint.unsupported(f"the pooling {modes}", "one of cls, mean and max is")
    return str(modes[0])


def _sentence_embedding(checkpoint: Checkpoint, width: int) -> Head:
    modules = {
        module["type"].rpartition(".")[2]: module["path"] for module in checkpoint.json("modules.json")
    }
    if list(modules) not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise checkpoint.unsupported(f"the modules {list(modules)}", "Transformer, Pooling and Normalize are")
    for file, key in (
        ("sentence_bert_config", "do_lower_case"),
        ("config_sentence_transformers", "default_prompt_name"),
    ):
        if (checkpoint.json(f"{file}.json") or {}).get(key):
            raise checkpoint.unsupported(f"{key} in {file}.json", "text goes to the tokenizer as it is")
    mode = _pooling_mode(checkpoint, modules["Pooling"])

    def run(x: Tensor, keep: Tensor) -> Tensors:
        real = tf.cast(keep, tf.float32)
        if mode == "mean":
            shares = real / tf.maximum(tf.reduce_sum(real, 1, keepdims=True), 1.0)
            pooled = tf.matmul(shares[:, None], x)[:, 0]
        else:
            pooled = x[:, 0] if mode == "cls" else tf.reduce_max(x + (real[..., None] - 1) * 1e9, 1)
        return {"embedding": tf.math.l2_normalize(pooled, -1) if "Normalize" in modules else pooled}

    spec = TensorSpec("embedding", "float32", (BATCH, width))
    return Head((spec,), [], run, Embedding(spec.name), first_token_only=mode == "cls")
