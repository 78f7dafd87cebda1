"""A Hugging Face checkpoint's files, from a folder or from the hub."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_export.sources.naming import kind_of
from attn_export.sources.weights.tensor_files import TensorFile, open_tensors
from attn_runtime.errors import AttnError, first_line

_FILES = ["*.json", "vocab.txt", "model.safetensors", "model-*-of-*.safetensors"]
_BASE_PREFIX = re.compile(r"^(bert|distilbert|roberta|vit|dinov2|model)\.")
_LEGACY_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]
    tensors: TensorFile  # named as in the base model, without the prefix that a head adds

    def json(self, file: str) -> Any:
        """A JSON file of the checkpoint, or None if it has none."""
        return _read_json(self.folder / file)

    def size(self, key: str) -> int:
        value = self.config.get(key)
        if not isinstance(value, int) or value < 1:
            raise AttnError(
                f"{self.name}: config.json has {key} = {value!r}; expected a positive whole number."
            )
        return value

    def require(self, **implemented: Any) -> None:
        """Refuse a config option whose value is not the one that we implement."""
        for key, value in implemented.items():
            if self.config.get(key) not in (None, value):
                raise self.unsupported(f"{key} = {self.config[key]!r}", f"only {value!r} is")

    def unsupported(self, found: str, supported: str) -> AttnError:
        return AttnError(
            f"{self.name} has {found}, which is not implemented; {supported}. Use another checkpoint."
        )

    @property
    def head(self) -> str:
        """What follows "For" in the architecture's name, such as SequenceClassification; else empty."""
        architecture: str = (self.config.get("architectures") or [""])[0]
        return architecture.partition("For")[2]

    def labels(self, count: int) -> tuple[str, ...]:
        names = self.config.get("id2label") or {}
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise AttnError(f"{path} is not valid JSON ({first_line(error)}). Download it again.") from None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise AttnError(
            f"{name} is a Hugging Face id, which needs the `hub` extra: pip install '.[hub]'."
        ) from None
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["onnx/*", "coreml/*"]))
    except Exception as error:  # the client's errors come from several libraries
        raise AttnError(
            f"{name} is not a file here, and downloading it from Hugging Face failed: {first_line(error)}. "
            "Check the name and the connection, or give a folder."
        ) from None


def _base_name(name: str) -> str:
    for old, new in _LEGACY_NORM.items():
        name = name.replace(old, new)
    return _BASE_PREFIX.sub("", name)


@contextmanager
def opened(name: str) -> Iterator[Checkpoint]:
    folder = _download(name) if kind_of(name) == "hub" else Path(name)
    config = _read_json(folder / "config.json")
    if not isinstance(config, dict):
        raise AttnError(
            f"{name} has no config.json; expected a Hugging Face checkpoint as save_pretrained writes it."
        )
    files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("model-*-of-*.safetensors"))
    if not files:
        raise AttnError(
            f"{name} has no model.safetensors. Pickled weights such as pytorch_model.bin are never opened; "
            "save the model again with save_pretrained."
        )
    with open_tensors(*files) as tensors:
        yield Checkpoint(name, folder, config, tensors.renamed(_base_name))
