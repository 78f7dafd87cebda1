"""An opened Hugging Face checkpoint.

The model that we build from it is also the judge of the export. So whatever is in a checkpoint and is
not implemented has to be refused here: no later check could see it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from attn_export.quantize.weights import Linear
from attn_export.sources.hub.files import Files
from attn_export.sources.tensor_files import TensorFile, open_tensors
from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

# In GPT-2 "transformer" is such a prefix, and in DistilBERT it is part of the base model.
_BASE_PREFIX = re.compile(r"^(bert|distilbert|roberta|mpnet|vit|dinov2|model|transformer(?!\.layer\.))\.")
_LEGACY_NORM = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# Index buffers, and the parts of a stock model that only training or another head uses.
_UNUSED = re.compile(
    r"embeddings\.(position_ids|token_type_ids|mask_token)$|pooler\.dense\.(weight|bias)$"
    r"|cls\.(predictions|seq_relationship)\.|lm_head\.|vocab_(transform|layer_norm|projector)\."
    r"|decoder\.|proj_out\."
)


class Tensors:
    """A checkpoint's tensors, named as in the base model. It remembers which were read."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self.unread = set(file.names)

    def __contains__(self, name: str) -> bool:
        return name in self._file

    def get(self, name: str, *shape: int | None) -> Array:
        self.unread.discard(name)
        return self._file.get(name, *shape)

    def torch_linear(self, prefix: str, inputs: int | None = None, outputs: int | None = None) -> Linear:
        self.unread -= {f"{prefix}.weight", f"{prefix}.bias"}
        return self._file.torch_linear(prefix, inputs, outputs)


@dataclass(frozen=True)
class Checkpoint:
    files: Files
    config: dict[str, Any]
    open_files: ExitStack

    @property
    def name(self) -> str:
        return self.files.name

    @cached_property
    def tensors(self) -> Tensors:
        """The first use downloads the weights, so check the settings before it."""
        stored = self.open_files.enter_context(open_tensors(*self.files.weights()))
        renamed = stored.renamed(_base_name)
        if len(renamed.names) < len(stored.names):
            raise self.unsupported("two copies of its model", "one model in a checkpoint is")
        return Tensors(renamed)

    def settings(self, file: str) -> dict[str, Any]:
        """A JSON object of the checkpoint; empty if it has no such file."""
        found = self.files.json(file)
        if not isinstance(found, dict | None):
            raise AttnError(f"{self.name}: {file} holds a {type(found).__name__}; expected a JSON object.")
        return found or {}

    def size(self, key: str, default: int | None = None) -> int:
        value = self.config.get(key)
        return self._positive(key, default if value is None else value)

    def number(self, key: str, value: Any) -> float:
        """A setting's value, which has to be above zero."""
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise AttnError(f"{self.name}: config.json has {key} = {value!r}; expected a positive number.")
        return float(value)

    def sides(self, key: str) -> tuple[int, int]:
        """A height and a width, of which a config may give one for both."""
        value = self.config.get(key)
        height, width = value if isinstance(value, list) and len(value) == 2 else (value, value)
        return self._positive(key, height), self._positive(key, width)

    def _positive(self, key: str, value: Any) -> int:
        if not isinstance(value, int) or value < 1:
            raise AttnError(
                f"{self.name}: config.json has {key} = {value!r}; expected a positive whole number."
            )
        return value

    def require(self, file: str = "config.json", /, **implemented: Any) -> None:
        """Refuse an option whose value is not the one that we implement."""
        found = self.settings(file)
        for key, value in implemented.items():
            if found.get(key) not in (None, value):
                raise self.unsupported(f"{key} = {found[key]!r} in {file}", f"only {value!r} is")

    def require_all_read(self, prefixes: Sequence[str] = ("",), unused: re.Pattern[str] = _UNUSED) -> None:
        unread = sorted(
            name
            for name in self.tensors.unread
            if name.startswith(tuple(prefixes)) and not unused.match(name)
        )
        if unread:
            more = f" and {len(unread) - 4} more" * (len(unread) > 4)
            raise AttnError(
                f"{self.name} has tensors that a stock {self.config['model_type']} model of these sizes "
                f"does not use: {', '.join(unread[:4])}{more}. Without them it would be another model. "
                "If they are an adapter, merge it with peft's merge_and_unload and save the model again."
            )

    def unsupported(self, found: str, supported: str) -> AttnError:
        return AttnError(
            f"{self.name} has {found}, which is not implemented; {supported}. Use another checkpoint."
        )

    @property
    def architecture(self) -> str:
        """The model's class in transformers; empty if the config names none."""
        return str((self.config.get("architectures") or [""])[0])

    @property
    def head(self) -> str:
        """What follows "For" in the architecture's name, such as SequenceClassification; else empty."""
        return self.architecture.partition("For")[2]

    def labels(self, count: int) -> tuple[str, ...]:
        names = self.config.get("id2label") or {}
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _base_name(name: str) -> str:
    for old, new in _LEGACY_NORM.items():
        name = name.replace(old, new)
    return _BASE_PREFIX.sub("", name)


@contextmanager
def opened(name: str) -> Iterator[Checkpoint]:
    files = Files.of(name)
    if (files.folder / "adapter_config.json").is_file():
        raise AttnError(
            f"{name} has an adapter_config.json; expected a whole model. Merge the adapter with peft's "
            "merge_and_unload, and save the result in a new folder."
        )
    config = files.json("config.json")
    if not isinstance(config, dict):
        raise AttnError(
            f"{name} has no config.json; expected a Hugging Face checkpoint as save_pretrained writes it."
        )
    with ExitStack() as open_files:
        yield Checkpoint(files, config, open_files)
