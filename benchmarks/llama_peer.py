"""A Llama checkpoint as llama.cpp's Q8_0."""

import json
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import snapshot_download

from attn_export.sources.tensor_files import open_tensors
from attn_runtime.arrays import Array


def _interleaved(kernel: Array, heads: int) -> Array:
    """transformers turns a head's two halves against each other, and llama.cpp its neighbouring channels."""
    return kernel.reshape(heads, 2, -1, kernel.shape[1]).swapaxes(1, 2).reshape(kernel.shape)


def _describe(writer: Any, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])


def converted(name: str, path: Path) -> Path:
    if path.exists():
        return path
    folder = Path(
        snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    )
    config, tokenizer = (
        json.loads((folder / file).read_text("utf-8")) for file in ("config.json", "tokenizer.json")
    )
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    _describe(writer, config, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with open_tensors(folder / "model.safetensors") as tensors:
        for stored in tensors.names:
            array, own = tensors.get(stored), str(names.get_name(stored, try_suffixes=[".weight"]))
            if count := heads.get(stored.split(".")[-2]):
                array = _interleaved(array, count)
            if array.ndim == 1:
                writer.add_tensor(own, array)
            else:
                writer.add_tensor(own, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
