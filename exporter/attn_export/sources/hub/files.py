"""Where a checkpoint's files come from: a folder, or the hub, which gives the weights only when asked."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_export.sources.naming import kind_of
from attn_runtime.errors import AttnError, first_line

_SETTINGS = [
    *("config.json", "adapter_config.json", "preprocessor_config.json", "processor_config.json"),
    *(
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "*Pooling/config.json",
    ),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
    *("generation_config.json", "chat_template.jinja"),
]
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors"]


@dataclass(frozen=True)
class Files:
    name: str
    folder: Path
    is_from_hub: bool = False
    is_whole: bool = True  # False for a cached copy of which nothing says what else the hub has

    @classmethod
    def of(cls, name: str) -> Files:
        if kind_of(name) != "hub":
            return cls(name, Path(name))
        folder = _download(name, _SETTINGS)
        from huggingface_hub import get_cached_repo_tree

        with suppress(Exception):  # its error has no public class
            return cls(name, folder, True, bool(get_cached_repo_tree(name, revision=folder.name)))
        return cls(name, folder, True, False)

    def find(self, file: str) -> Path | None:
        """The file, or None if the checkpoint is known to have none."""
        if (self.folder / file).is_file():
            return self.folder / file
        if not self.is_whole:
            from huggingface_hub import try_to_load_from_cache

            if try_to_load_from_cache(self.name, file, revision=self.folder.name) is None:
                raise AttnError(
                    f"Hugging Face cannot be reached, and the cached copy of {self.name} is missing {file}, "
                    "which may change what the model computes. Export once while online, or give a folder."
                )
        return None

    def json(self, file: str) -> Any:
        path = self.find(file)
        try:
            return path and json.loads(path.read_text("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise AttnError(f"{path} is not valid JSON ({first_line(error)}). Download it again.") from None

    def weights(self) -> list[Path]:
        if self.is_from_hub:
            _download(self.name, _WEIGHTS, self.folder.name)
        for pattern in _WEIGHTS:
            if found := sorted(self.folder.glob(pattern)):
                return found
        raise AttnError(
            f"{self.name} has no model.safetensors. Pickled weights such as pytorch_model.bin are never "
            "opened; save the model again with save_pretrained."
        )


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError:
        raise AttnError(
            f"{name} is a Hugging Face id, which needs the `hub` extra: pip install '.[hub]'."
        ) from None
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise AttnError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then log in with `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise AttnError(
            f"{name} is not a file here, and Hugging Face shows no such model. Check the name; "
            "for a private model, log in with `hf auth login`."
        ) from None
    except Exception as error:  # the client's errors come from several libraries
        raise AttnError(
            f"{name} is not a file here, and downloading it from Hugging Face failed: {first_line(error)}. "
            "Check the name and the connection, or give a folder."
        ) from None
