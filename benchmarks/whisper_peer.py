"""Whisper on CTranslate2, through faster-whisper. Its converter needs PyTorch, so we fill its spec."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from attn_runtime.arrays import Arrays


def _fill(spec: Any, tensors: Arrays, side: str) -> None:
    def linear(part: Any, *names: str) -> None:
        weights = [tensors[f"model.{side}.{name}.weight"] for name in names]
        biases = [  # K has none
            tensors.get(f"model.{side}.{name}.bias", np.zeros(len(weight), np.float32))
            for name, weight in zip(names, weights, strict=True)
        ]
        part.weight, part.bias = np.concatenate(weights), np.concatenate(biases)

    def norm(part: Any, name: str) -> None:
        part.gamma, part.beta = (tensors[f"model.{side}.{name}.{leaf}"] for leaf in ("weight", "bias"))

    def attention(part: Any, name: str, *groups: str) -> None:
        norm(part.layer_norm, f"{name}_layer_norm")
        for projection, group in zip(part.linear, groups, strict=True):
            linear(projection, *(f"{name}.{one}_proj" for one in group.split()))

    spec.position_encodings.encodings = tensors[f"model.{side}.embed_positions.weight"]
    norm(spec.layer_norm, "layer_norm")
    for index, layer in enumerate(spec.layer):
        attention(layer.self_attention, f"layers.{index}.self_attn", "q k v", "out")
        if side == "decoder":
            attention(layer.attention, f"layers.{index}.encoder_attn", "q", "k v", "out")
        norm(layer.ffn.layer_norm, f"layers.{index}.final_layer_norm")
        linear(layer.ffn.linear_0, f"layers.{index}.fc1")
        linear(layer.ffn.linear_1, f"layers.{index}.fc2")
    if side == "encoder":
        linear(spec.conv1, "conv1")
        linear(spec.conv2, "conv2")
    else:
        spec.embeddings.weight = spec.projection.weight = tensors["model.decoder.embed_tokens.weight"]


def converted(name: str, folder: Path) -> Path:
    from ctranslate2.specs import WhisperSpec

    settings = ["config.json", "generation_config.json", "tokenizer.json"]
    source = Path(snapshot_download(name, allow_patterns=[*settings, "model.safetensors"]))
    config, generation, tokenizer = (json.loads((source / file).read_bytes()) for file in settings)
    sides, tensors = ("encoder", "decoder"), load_file(source / "model.safetensors")
    spec = WhisperSpec(
        *(config[f"{side}_{size}"] for side in sides for size in ("layers", "attention_heads"))
    )
    for side in sides:
        _fill(getattr(spec, side), tensors, side)
    ids = tokenizer["model"]["vocab"] | {one["content"]: one["id"] for one in tokenizer["added_tokens"]}
    spec.register_vocabulary(sorted(ids, key=ids.get))
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation["lang_to_id"].values())
    spec.config.alignment_heads = generation["alignment_heads"]
    spec.validate()
    spec.optimize(quantization="int8")
    folder.mkdir(parents=True, exist_ok=True)
    spec.save(str(folder))
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    return folder


def transcriber(folder: Path) -> Callable[[Path], str]:
    """One thread, and our settings: greedy, with timestamps, and no second try at a higher temperature."""
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=1)
    model.hf_tokenizer = model.hf_tokenizer.compile()  # faster-whisper predates this step of tokenizers 1.0

    def transcribe(path: Path) -> str:
        segments, _ = model.transcribe(
            str(path), language="en", beam_size=1, temperature=0, condition_on_previous_text=False
        )
        return "".join(segment.text for segment in segments)

    return transcribe
