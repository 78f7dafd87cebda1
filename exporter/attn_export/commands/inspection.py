"""`inspect`: what a bundle or a bare model file holds, and where it can run."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_export.boards.systems import SYSTEMS
from attn_export.bundle.result import sites_text, size_text
from attn_export.firmware.needs import Firmware, firmware_of, firmware_rows
from attn_export.formats.memory import memory_bytes
from attn_export.formats.model_file import Trap, Value
from attn_export.formats.reader import read_model, runtimes_for, traps_in
from attn_runtime.bundle.folder import MAX_FILE_BYTES, Bundle
from attn_runtime.commands.display import table
from attn_runtime.device import child
from attn_runtime.errors import AttnError


@dataclass(frozen=True)
class Inspection:
    file: str
    format: str
    bytes: int
    versions: dict[str, int]
    signatures: tuple[str, ...]
    inputs: dict[str, str]
    outputs: dict[str, str]
    operators: list[dict[str, Any]]
    sites: dict[str, str]
    # The main graph's `operators`, `taken` and `left` on this computer's LiteRT; or an `error`.
    xnnpack: dict[str, Any]
    firmware: Firmware | None  # of a TFLite file
    memory_bytes: int
    traps: list[Trap]
    systems: dict[str, list[str]]  # Raspberry Pi OS -> its interpreters that can run the file
    preprocessing: dict[str, Any]


def inspect(path: str | os.PathLike[str], *, variant: str | None = None) -> Inspection:
    file, preprocessing, recorded_memory = Path(path), {}, 0
    if file.is_dir():
        bundle = Bundle.open(file)
        chosen = bundle.manifest.variant(variant)
        name, recorded_memory = chosen.file, chosen.memory_bytes
        content, file, preprocessing = bundle.read(name), file / name, bundle.manifest.task.preprocessing
    elif not file.is_file():
        raise AttnError(f"{file} does not exist. Expected a bundle folder, a .tflite file or a .onnx file.")
    elif file.stat().st_size > MAX_FILE_BYTES:
        raise AttnError(
            f"{file} has {file.stat().st_size} bytes; neither format allows more than {MAX_FILE_BYTES}."
        )
    else:
        content = file.read_bytes()
    model = read_model(content, str(file))
    usable = runtimes_for(model)
    return Inspection(
        file=str(file),
        format=model.format,
        bytes=model.bytes,
        versions=model.versions,
        signatures=model.signatures,
        inputs=_described(model.inputs),
        outputs=_described(model.outputs),
        operators=[
            {"operator": kind, "version": version, "types": types, "count": count}
            for (kind, version, types), count in sorted(model.operator_counts().items())
        ],
        sites=model.site_types(),
        xnnpack=_delegation(file) if model.format == "tflite" else {},
        firmware=firmware_of(model, content) if model.format == "tflite" else None,
        memory_bytes=recorded_memory or memory_bytes(model),
        traps=traps_in(model),
        systems={one.title: [name for name in usable if name in one.runtimes] for one in SYSTEMS.values()},
        preprocessing=preprocessing,
    )


def _described(values: tuple[Value, ...]) -> dict[str, str]:
    return {
        value.name: f"{value.dtype} [{', '.join(str(size or '?') for size in value.shape)}]"
        + (f", scale {value.scales[0]:.6g}, zero point {value.zero_point}" if value.scales else "")
        for value in values
    }


def _delegation(file: Path) -> dict[str, Any]:
    process = child.run_module("attn_export.commands.delegation", str(file))
    return (
        {"error": child.cause_of_death(process)} if process.returncode else dict(json.loads(process.stdout))
    )


def _xnnpack_text(found: dict[str, Any]) -> str:
    if "error" in found:
        return f"unknown; LiteRT could not load the file here: {found['error']}"
    left = ", ".join(f"{count} {name}" for name, count in found["left"].items())
    taken = f"takes {found['taken']} of the main graph's {found['operators']} operators on LiteRT"
    return f"{taken}; leaves {left}" if left else taken


def inspection_text(found: Inspection) -> str:
    versions = "".join(f", {name} {version}" for name, version in found.versions.items())
    facts = [
        *(("input", f"{name}: {text}") for name, text in found.inputs.items()),
        *(("output", f"{name}: {text}") for name, text in found.outputs.items()),
        ("signatures", ", ".join(found.signatures)),
        ("weights", found.sites and sites_text(found.sites)),
        ("XNNPACK", found.xnnpack and _xnnpack_text(found.xnnpack)),
        ("memory", f"about {size_text(found.memory_bytes)}, plus Python and the interpreter"),
        *(firmware_rows(found.firmware) if found.firmware else ()),
        *(("expects", f"{key}: {value}") for key, value in found.preprocessing.items()),
    ]
    operators = [list(row.values()) for row in found.operators]
    traps = [(trap.effect, " and ".join(trap.runtimes), trap.cause) for trap in found.traps]
    return "\n".join(
        [
            f"{found.file}: {found.format}, {size_text(found.bytes)}{versions}",
            table(row for row in facts if row[1]),
            "Operators",
            table([("name", "version", "types", "count"), *operators]),
            "Traps",
            table(traps or [("none known",)]),
            "Runs on",
            table((system, ", ".join(names) or "nothing") for system, names in found.systems.items()),
        ]
    )
