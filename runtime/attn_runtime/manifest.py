"""The contents of manifest.json. docs/bundle-format.md describes each field."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from attn_runtime.errors import AttnError, first_line

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
VECTORS_FILE = "vectors.npz"
CHECKER_FILE = "check.pyz"
TOKENIZER_FILE = "tokenizer.json"
DIAGNOSTICS_FILE = "diagnostics.npz"
REPORT_FILE = "report.html"
BATCH, SEQ = "batch", "seq"

_PLAIN_FILE_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str | None, ...]  # sizes, BATCH, SEQ, or None for a size that the model picks
    limit: int | None = None  # integer values lie in [0, limit)
    default: int | None = None  # what fills the input if the caller leaves it out

    @property
    def seq_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape) if size == SEQ)

    def sized(self, batch: int, length: int) -> tuple[int, ...]:
        sizes: dict[Any, int] = {BATCH: batch, SEQ: length}
        return tuple(size if isinstance(size, int) else sizes[size] for size in self.shape)

    def shape_text(self) -> str:
        return "[" + ", ".join("?" if size is None else str(size) for size in self.shape) + "]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    batch: int
    lengths: tuple[int, ...]  # ascending, one static graph each; (0,) if no input has a SEQ axis
    pads: bool = False  # appending zeros to the inputs leaves the real tokens' results as they are
    mask: str | None = None  # the input that marks real tokens with 1

    def graph_name(self, length: int) -> str:
        return "serving_default" if length == self.lengths[-1] else f"length_{length}"


@dataclass(frozen=True)
class Task:
    kind: str = "features"  # or "embedding" or "classification"
    output: str | None = None  # the output that holds the embedding or the class scores
    labels: tuple[str, ...] = ()
    preprocessing: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """One model file."""

    name: str
    file: str
    runtimes: tuple[str, ...]  # the interpreters that compute it rightly
    min_snr: float
    memory_bytes: int
    recipe: dict[str, Any]
    sites: dict[str, str]  # site -> how its weights are stored, read back from the file
    quantization: dict[str, tuple[float, int]] = field(default_factory=dict)  # int8 I/O: scale, zero
    parity: dict[str, Any] = field(default_factory=dict)
    site_snr: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    format: str
    exporter_version: str
    source: dict[str, Any]
    samples: dict[str, Any]
    signature: Signature
    task: Task
    variants: tuple[Variant, ...]  # the first is the default
    files: dict[str, str]  # file name -> SHA-256

    def variant(self, name: str | None) -> Variant:
        for variant in self.variants:
            if name in (None, variant.name):
                return variant
        names = ", ".join(variant.name for variant in self.variants)
        raise AttnError(f"the bundle has no variant {name!r}. Choose one of: {names}.")

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, content: bytes) -> Manifest:
        try:
            fields = json.loads(content)
            version = fields["format_version"]
            if version > FORMAT_VERSION:
                raise AttnError(
                    f"the bundle has format version {version}; this runtime reads up to {FORMAT_VERSION}. "
                    f"Upgrade attn-runtime, or run the bundle's own {CHECKER_FILE}."
                )
            checksum = fields.pop("checksum")
            manifest = _parse(fields)
            for name in (*manifest.files, *(variant.file for variant in manifest.variants)):
                if not _PLAIN_FILE_NAME.fullmatch(name):
                    raise ValueError(f"it names {name!r}, which is outside the bundle")
            if checksum != _checksum(fields):
                raise ValueError("its checksum does not match")
        except AttnError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise AttnError(
                f"{MANIFEST_FILE} is damaged or was edited ({first_line(error)}). "
                "Copy the bundle again, or export it again."
            ) from None
        return manifest


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _build(kind: Any, fields: dict[str, Any], **built: Any) -> Any:
    tupled = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    return kind(**{**tupled, **built})


def _parse(fields: dict[str, Any]) -> Manifest:
    signature = fields["signature"]
    specs = {
        side: tuple(_build(TensorSpec, spec) for spec in signature[side]) for side in ("inputs", "outputs")
    }
    if not fields["variants"]:
        raise ValueError("it lists no model file")
    manifest: Manifest = _build(
        Manifest,
        {key: value for key, value in fields.items() if key != "format_version"},
        signature=_build(Signature, signature, **specs),
        task=_build(Task, fields["task"]),
        variants=tuple(_build(Variant, variant) for variant in fields["variants"]),
    )
    return manifest
