"""An opened Hugging Face checkpoint.

The model that we build from it is also the judge of the export. So whatever is in a checkpoint and is
not implemented has to be refused here: no later check could see it.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from attn_export.options import require_divisible
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.architecture import Architecture, Dense
from attn_export.sources.hub.files import Files
from attn_export.sources.names import stem_of
from attn_export.sources.tensor_files import TensorFile, open_tensors
from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

MAX_BLOCKS = 1024
# transformers' names, and ours.
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Family:
    describe: Callable[[Checkpoint], Architecture]
    classes: tuple[str, ...]  # in transformers
    options: str = ""  # the config keys that it reads or may ignore, besides those of settings/config.py
    fixed: Mapping[str, Any] = field(default_factory=dict)  # those that it takes at one value only
    tokenizer: str = "TokenizersBackend"  # its class, where the checkpoint names none
    has_own_tokenizer: bool = False  # tokenizer.json holds as it is, whatever class is named
    renames: Mapping[str, str] = field(
        default_factory=dict
    )  # patterns in stored names, and what replaces them
    unused: str = ""  # a pattern for the tensors that the model may leave unread


@dataclass(frozen=True)
class Tensors:
    """A checkpoint's tensors, under its family's names. It remembers which were read."""

    file: TensorFile
    unread: set[str]
    prefix: str = ""

    def under(self, prefix: str) -> Tensors:
        return replace(self, prefix=prefix)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.file

    def get(self, name: str, *shape: int | None) -> Array:
        self.unread.discard(self.prefix + name)
        return self.file.get(self.prefix + name, *shape)

    def linear(self, part: Dense, inputs: int, outputs: int | None = None) -> Linear:
        weight, bias = f"{part.name}.weight", f"{part.name}.bias"
        kernel = (
            self.get(weight, inputs, outputs) if part.is_transposed else self.get(weight, outputs, inputs).T
        )
        return Linear.of(kernel, self.get(bias, kernel.shape[1]) if part.bias and bias in self else None)


def unsupported(name: str, found: str, supported: str) -> AttnError:
    return AttnError(f"{name} has {found}, which is not implemented; {supported}. Use another checkpoint.")


@dataclass(frozen=True)
class Checkpoint:
    files: Files
    config: dict[str, Any]
    family: Family
    open_files: ExitStack

    @property
    def name(self) -> str:
        return self.files.name

    @cached_property
    def tensors(self) -> Tensors:
        """The first use downloads the weights, so check the settings before it."""
        stored = self.open_files.enter_context(open_tensors(*self.files.weights()))
        renamed = stored.renamed(self._renamed)
        if len(renamed.names) < len(stored.names):
            raise self.unsupported("two copies of its model", "one model in a checkpoint is")
        return Tensors(renamed, set(renamed.names))

    def _renamed(self, name: str) -> str:
        for pattern, new in self.family.renames.items():
            name = re.sub(pattern, new, name)
        return name

    def settings(self, file: str) -> dict[str, Any]:
        """A JSON object of the checkpoint; empty if it has no such file."""
        found = self.files.json(file)
        if not isinstance(found, dict | None):
            raise AttnError(f"{self.name}: {file} holds a {type(found).__name__}; expected a JSON object.")
        return found or {}

    def _value(self, key: str, default: Any) -> Any:
        return default if self.config.get(key) is None else self.config[key]

    def _wrong(self, key: str, value: Any, expected: str) -> AttnError:
        return AttnError(f"{self.name}: config.json has {key} = {value!r:.60}; expected {expected}.")

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._value(key, default))

    def size(self, key: str, default: int | None = None) -> int:
        return self._positive(key, self._value(key, default))

    def number(self, key: str, default: float | None = None) -> float:
        return self.positive_number(key, self._value(key, default))

    def positive_number(self, key: str, value: Any) -> float:
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._wrong(key, value, "a positive number")
        return float(value)

    def choice(self, key: str, known: Sequence[str]) -> str:
        """The first is the default."""
        if (value := self._value(key, known[0])) not in known:
            raise self.unsupported(f"{key} = {value!r:.60}", f"{', '.join(known)} are")
        return str(value)

    def activation(self, key: str, default: str) -> str:
        name = self._value(key, default)
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise self.unsupported(f"the activation {name!r}", f"{', '.join(_ACTIVATIONS)} are")
        return _ACTIVATIONS[name]

    def block_count(self, key: str = "num_hidden_layers") -> int:
        if (count := self.size(key)) > MAX_BLOCKS:
            raise self._wrong(key, count, f"at most {MAX_BLOCKS}")
        return count

    def sizes(
        self,
        blocks: str = "num_hidden_layers",
        width: str = "hidden_size",
        heads: str = "num_attention_heads",
    ) -> tuple[int, int, int, int]:
        """The number of blocks, the width, and the heads' count and depth, where they divide the width."""
        require_divisible(self.size(width), self.size(heads))
        return (
            self.block_count(blocks),
            self.size(width),
            self.size(heads),
            self.size(width) // self.size(heads),
        )

    def key_heads(self, heads: int, default: int | None = None) -> int:
        count = self.size("num_key_value_heads", default or heads)
        if heads % count:
            raise self._wrong("num_key_value_heads", count, f"a number that divides its {heads} heads")
        return count

    def sides(self, key: str) -> tuple[int, int]:
        """A height and a width, of which a config may give one for both."""
        value = self.config.get(key)
        height, width = value if isinstance(value, list) and len(value) == 2 else (value, value)
        return self._positive(key, height), self._positive(key, width)

    def _positive(self, key: str, value: Any) -> int:
        if not isinstance(value, int) or value < 1:
            raise self._wrong(key, value, "a positive whole number")
        return value

    def require(self, file: str = "config.json", /, **implemented: Any) -> None:
        """Refuse an option whose value is not the one that we implement."""
        found = self.settings(file)
        for key, value in implemented.items():
            if found.get(key) not in (None, value):
                raise self.unsupported(f"{key} = {found[key]!r} in {file}", f"only {json.dumps(value)} is")

    def require_positions(self, length: int, most: int) -> None:
        if length > most:
            raise AttnError(f"--seq-len is {length}; {self.name} has only {most} positions.")

    def require_all_read(self, unused: str = "", prefixes: Sequence[str] = ("",)) -> None:
        """Those with one of the prefixes, apart from those that match the pattern `unused`."""
        unread = sorted(
            name
            for name in self.tensors.unread
            if name.startswith(tuple(prefixes)) and not (unused and re.match(unused, name))
        )
        if unread:
            more = f" and {len(unread) - 4} more" if len(unread) > 4 else ""
            raise AttnError(
                f"{self.name} has tensors that a stock {self.config['model_type']} model of these sizes "
                f"does not use: {', '.join(unread[:4])}{more}. Without them it would be another model. "
                "If they are an adapter, merge it with peft's merge_and_unload and save the model again."
            )

    def unsupported(self, found: str, supported: str) -> AttnError:
        return unsupported(self.name, found, supported)

    def description(self, blocks: int | str, width: int) -> str:
        return f"{stem_of(self.name)}: {self.config['model_type']}, {blocks} blocks, width {width}"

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
