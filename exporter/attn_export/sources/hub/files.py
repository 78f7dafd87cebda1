"""Where a checkpoint's files come from: a folder, or the hub, which gives the weights only when asked."""

import glob
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from attn_export.sources.names import kind_of
from attn_runtime.errors import AttnError, first_line

_CONFIGS = ["config.json", "adapter_config.json"]  # fetched first, as they may be refused
_SETTINGS = [
    *("preprocessor_config.json", "processor_config.json"),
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
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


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
        folder = _download(name, _CONFIGS)
        from huggingface_hub import get_cached_repo_tree

        with suppress(Exception):  # its error has no public class
            return cls(name, folder, True, bool(get_cached_repo_tree(name, revision=folder.name)))
        return cls(name, folder, True, False)

    @cached_property
    def _with_settings(self) -> Path:
        return _download(self.name, _SETTINGS, self.folder.name) if self.is_from_hub else self.folder

    def find(self, file: str) -> Path | None:
        """The file, or None if the checkpoint is known to have none."""
        path = (self.folder if file in _CONFIGS else self._with_settings) / file
        if path.is_file():
            return path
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
        """As in transformers: the one file, or else the shards that the index names. Others may be stale."""
        if self._fetched([_WEIGHTS]):
            return [self.folder / _WEIGHTS]
        if not self._fetched([_INDEX]):
            raise AttnError(
                f"{self.name} has no {_WEIGHTS}, and no {_INDEX} to name its shards. Pickled weights such as "
                "pytorch_model.bin are never opened; save the model again with save_pretrained."
            )
        shards = self._shards()
        if not self._fetched(shards):
            missing = next(one for one in shards if not (self.folder / one).is_file())
            raise AttnError(f"{self.name} is missing {missing}, which {_INDEX} names. Copy the whole folder.")
        return [self.folder / one for one in shards]

    def _fetched(self, files: list[str]) -> bool:
        if self.is_from_hub:
            _download(self.name, list(map(glob.escape, files)), self.folder.name)
        return all((self.folder / one).is_file() for one in files)

    def _shards(self) -> list[str]:
        index = self.json(_INDEX)
        places = index.get("weight_map") if isinstance(index, dict) else None
        if not (places and isinstance(places, dict)):
            raise AttnError(f"{self.name}: {_INDEX} has no weight_map. Save the model again.")
        shards = sorted(set(map(str, places.values())))
        for path in map(Path, shards):
            if path.anchor or ".." in path.parts or path.suffix != ".safetensors":
                raise AttnError(
                    f"{self.name}: {_INDEX} names {str(path)!r}; expected a .safetensors file in its own "
                    "folder. Save the model again with save_pretrained."
                )
        return shards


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
