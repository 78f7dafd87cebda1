"""The contents of manifest.json. docs/bundle-format.md describes each field."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from attn_runtime.bundle.generation import Generation, Prompts
from attn_runtime.bundle.hops import Hops, Pace
from attn_runtime.bundle.migration import from_version_1
from attn_runtime.bundle.signature import Axis, Role, Signature, State, TensorSpec
from attn_runtime.bundle.task import (
    Answering,
    Audio,
    Classification,
    Embedding,
    Images,
    Preprocessor,
    Task,
    Text,
)
from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.errors import AttnError, first_line

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
VECTORS_FILE = "vectors.npz"
CHECKER_FILE = "check.pyz"
TOKENIZER_FILE = "tokenizer.json"
DIAGNOSTICS_FILE = "diagnostics.npz"
REPORT_FILE, HEADER_FILE = "report.html", "model.h"

PREPROCESSORS = {kind.kind: kind for kind in (Preprocessor, Text, Prompts, Images, Audio, Speech)}
TASKS = {kind.kind: kind for kind in (Task, Embedding, Classification, Answering, Generation, Transcription)}

_PLAIN_FILE_NAME = re.compile(r"\w[\w.-]*")
_UPGRADE = f"Upgrade attn-runtime, or run the bundle's own {CHECKER_FILE}."


@dataclass(frozen=True)
class Source:
    description: str
    kind: str
    location: str | None  # a file's name without its folder, or a hub id; never code
    options: dict[str, Any]  # those that shape the original
    fingerprint: str | None = None  # of the original's weights


@dataclass(frozen=True)
class Samples:
    origin: str  # of those that the export was judged on
    calibration: int  # how many others shaped the file
    stored: str  # the origin of those in the bundle


@dataclass(frozen=True)
class Variant:
    """One model file."""

    name: str
    file: str
    runtimes: tuple[str, ...]  # the interpreters that give the right results for it
    min_snr: float
    memory_bytes: int
    recipe: dict[str, Any]
    sites: dict[str, str]  # site -> how its weights are stored, read back from the file
    quantization: dict[str, tuple[float, int]] = field(default_factory=dict)  # integer I/O: scale, zero
    integer_types: dict[str, str] = field(default_factory=dict)  # of the inputs, where that is not int8
    bounds: dict[str, dict[str, Any]] = field(default_factory=dict)  # input -> what its integers cover
    room: float | None = None  # its ranges hold inputs this many times as far from their mean as the data
    suits_micro: bool = False
    parity: dict[str, Any] = field(default_factory=dict)
    site_snr: dict[str, float] = field(default_factory=dict)
    multiply_adds: int = 0  # of one call of the longest graph; 0 if unknown
    oldest: dict[str, str] = field(default_factory=dict)  # interpreter -> a first release later than usual
    coverage: dict[str, Any] = field(default_factory=dict)  # how much is quantized, and what is not
    # For fp16 arithmetic: input -> the range of a row's largest value within which the file is proved.
    levels: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    format: str
    exporter_version: str
    source: Source
    samples: Samples
    entries: tuple[Signature, ...]  # the first is the one that `run` calls
    task: Task
    variants: tuple[Variant, ...]  # the first is the default
    files: dict[str, str]  # file name -> SHA-256

    @property
    def signature(self) -> Signature:
        return self.entries[0]

    def entry(self, name: str) -> Signature | None:
        return next((entry for entry in self.entries if entry.name == name), None)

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
                    + _UPGRADE
                )
            if fields.pop("checksum") != _checksum(fields):
                raise ValueError("its checksum does not match")
            del fields["format_version"]
            # Version 3 only added to version 2, and each addition's default is what version 2 did.
            manifest = _parse(from_version_1(fields) if version == 1 else fields)
            for name in (*manifest.files, *(variant.file for variant in manifest.variants)):
                if not _PLAIN_FILE_NAME.fullmatch(name):
                    raise ValueError(f"it names {name!r}, which is outside the bundle")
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


def _require_known(names: Iterable[str], known: Collection[str]) -> None:
    """The checksum was right, so a later release wrote whatever is unknown here."""
    for name in names:
        if name not in known:
            raise AttnError(f"the bundle needs {name!r}, which this runtime does not know. {_UPGRADE}")


def _build(kind: Any, fields: dict[str, Any], **built: Any) -> Any:
    _require_known(fields, kind.__dataclass_fields__)
    tupled = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    return kind(**{**tupled, **built})


def _typed(kinds: dict[str, Any], fields: dict[str, Any], **built: Any) -> Any:
    _require_known([fields["kind"]], kinds)
    return _build(kinds[fields["kind"]], {key: fields[key] for key in fields if key != "kind"}, **built)


def _tensor(fields: dict[str, Any]) -> Any:
    _require_known([fields["role"]], [role.value for role in Role])
    return _build(TensorSpec, fields, role=Role(fields["role"]))


def _hops(fields: dict[str, Any]) -> Any:
    paces = {
        kind: {name: _build(Pace, pace) for name, pace in fields[kind].items()}
        for kind in ("sequences", "answers")
    }
    return _build(Hops, fields, **paces)


def _entry(fields: dict[str, Any]) -> Any:
    return _build(
        Signature,
        fields,
        axes=tuple(_build(Axis, axis) for axis in fields["axes"]),
        state=tuple(_build(State, state) for state in fields["state"]),
        inputs=tuple(map(_tensor, fields["inputs"])),
        outputs=tuple(map(_tensor, fields["outputs"])),
        hops=_hops(fields["hops"]) if fields.get("hops") else None,
    )


def _parse(fields: dict[str, Any]) -> Manifest:
    if not (fields["variants"] and fields["entries"]):
        raise ValueError("it lists no model")
    task = fields["task"]
    manifest: Manifest = _build(
        Manifest,
        fields,
        source=_build(Source, fields["source"]),
        samples=_build(Samples, fields["samples"]),
        entries=tuple(map(_entry, fields["entries"])),
        task=_typed(TASKS, task, preprocessor=_typed(PREPROCESSORS, task["preprocessor"])),
        variants=tuple(_build(Variant, variant) for variant in fields["variants"]),
    )
    return manifest
