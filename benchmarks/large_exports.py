"""What an export takes for the shapes of larger language models. Their weights are made up."""

import json
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.decoders import exported
from benchmarks.tables import Row
from benchmarks.workloads import BUILD, Workload

_KEYS = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
_SHARED = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 128),
    "Llama-3.2-1B": ("llama", 128_256, 2048, 8192, 16, 32, 64),
}


def _shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner, depth = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * depth, config["num_key_value_heads"] * depth
    block: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, width)),
        "mlp.down_proj": (width, inner),
        "self_attn.q_proj": (queries, width),
        "self_attn.o_proj": (width, queries),
    }
    if config["model_type"] == "qwen3":
        block |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (depth,))
    yield from (("embed_tokens", (config["vocab_size"], width)), ("norm", (width,)))
    for index in range(config["num_hidden_layers"]):
        yield from ((f"layers.{index}.{name}", shape) for name, shape in block.items())


def _made_up(name: str, config: dict[str, Any]) -> Workload:
    folder, random = BUILD / name / "checkpoint", np.random.default_rng(0)
    if not (folder / "config.json").exists():
        tensors = {
            f"model.{part}.weight": (
                0.02 * random.standard_normal(shape, np.float32) + (len(shape) == 1)
            ).astype(ml_dtypes.bfloat16)
            for part, shape in _shapes(config)
        }
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
    return Workload(name, str(folder))


def large_exports() -> list[Row]:
    rows = []
    for name, values in SHAPES.items():
        config = dict(zip(_KEYS.split(), values, strict=True)) | _SHARED
        millions = sum(np.prod(shape) for _, shape in _shapes(config)) / 1e6
        rows.append(
            {"model": name, "parameters_M": millions, **exported(_made_up(name, config), "tflite", "int8")[1]}
        )
    return rows
