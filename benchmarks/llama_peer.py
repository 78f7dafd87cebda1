"""A Llama checkpoint in llama.cpp's own types, and llama.cpp built for a Pi 5."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import snapshot_download

from attn_export.sources.tensor_files import open_tensors
from attn_runtime.arrays import Array

_CROSS, _ITS_NEEDS = "aarch64-linux-gnu", ("diskcache", "jinja2", "markupsafe", "typing-extensions")
_FOR_A76 = {
    "CMAKE_SYSTEM_NAME": "Linux",
    "CMAKE_SYSTEM_PROCESSOR": "aarch64",
    "CMAKE_C_COMPILER": f"{_CROSS}-gcc",
    "CMAKE_CXX_COMPILER": f"{_CROSS}-g++",
    "GGML_CPU_ARM_ARCH": "armv8.2-a+dotprod+fp16",
    **dict.fromkeys(("GGML_NATIVE", "GGML_OPENMP", "LLAMA_OPENSSL", "LLAVA_BUILD"), "OFF"),
}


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


def _write_fp16(name: str, path: Path) -> None:
    folder = Path(
        snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    )
    config, tokenizer = (
        json.loads((folder / file).read_text("utf-8")) for file in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, config, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with open_tensors(folder / "model.safetensors") as tensors:
        for stored in tensors.names:
            array, own = tensors.get(stored), str(names.get_name(stored, try_suffixes=[".weight"]))
            if count := heads.get(stored.split(".")[-2]):
                array = _interleaved(array, count)
            writer.add_tensor(own, array if array.ndim == 1 else array.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(name: str, kind: str, folder: Path) -> Path:
    """`kind` is Q8_0 or Q4_0."""
    path, whole = folder / f"{kind}.gguf", folder / "fp16.gguf"
    if not path.exists():
        _write_fp16(name, whole)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), settings):
            raise RuntimeError(f"llama.cpp could not quantize {name}")
        whole.unlink()
    return path


def built_for_a76(folder: Path) -> Path | None:
    """A folder from which an emulated Pi 5 can import llama_cpp. None without g++-aarch64-linux-gnu."""
    if not folder.exists():
        if not shutil.which(f"{_CROSS}-g++"):
            return None
        flags = " ".join(f"-D{name}={value}" for name, value in _FOR_A76.items())
        words = ["install", "--no-cache-dir", "--no-deps", "--target", str(folder), *_ITS_NEEDS]
        wanted = f"llama-cpp-python=={version('llama-cpp-python')}"
        subprocess.run(
            [sys.executable, "-m", "pip", *words, wanted],
            env=os.environ | {"CMAKE_ARGS": flags},
            check=True,
            capture_output=True,
        )
    return folder
