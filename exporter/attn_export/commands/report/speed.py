"""Latencies for the report: this computer's, beside float, and those brought from devices."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attn_export.commands.deployment import TIMINGS_FOLDER
from attn_export.commands.recheck import rebuilt
from attn_export.options import CustomObjects
from attn_runtime.bundle.folder import MAX_MANIFEST_BYTES, Bundle
from attn_runtime.commands import benchmark
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters.backends import open_interpreter
from attn_runtime.model import Model

SECONDS = 1.0


@dataclass(frozen=True)
class Timed:
    name: str
    where: str
    megabytes: float
    latencies: tuple[benchmark.Latency, ...]
    emulated: bool = False
    waits: tuple[benchmark.Wait, ...] = ()


def timed_here(model: Model, source: Any, custom_objects: CustomObjects) -> tuple[list[Timed], str | None]:
    """Every variant and the float model, on one thread; and why float is missing, if it is."""
    bundle, where = model.bundle, f"this computer, {model.runtime}, 1 thread"
    rows = []
    for one in bundle.manifest.variants:
        own = Model(bundle, one, None, 1)
        latencies, waits = benchmark.time_model(own, SECONDS), benchmark.time_waits(own, SECONDS)[0]
        rows.append(Timed(one.name, where, _megabytes(bundle, one.file), latencies, waits=waits))
    if model.signature.only_streams or any(row.name == "float32" for row in rows):
        return rows, None
    try:
        content = _float_file(bundle, source, custom_objects)
    except AttnError as error:
        return rows, str(error)
    interpreter = open_interpreter(model.runtime, content, 1)
    latencies = benchmark.time_calls(
        bundle, lambda feed, graph: interpreter(model.signature.graph_name(graph), feed), SECONDS
    )
    return [*rows, Timed("float32, for comparison", where, len(content) / 1e6, latencies)], None


def _megabytes(bundle: Bundle, file: str) -> float:
    return (bundle.path / file).stat().st_size / 1e6


def _float_file(bundle: Bundle, source: Any, custom_objects: CustomObjects) -> bytes:
    with rebuilt(bundle, source, custom_objects, None) as survey:
        from attn_export.bundle.footprint import float_file
        from attn_export.planning.planner import draft_plan

        return float_file(bundle.manifest.format, survey, draft_plan(survey, {}))


def timed_by_deploy(bundle: Bundle) -> list[Timed]:
    """What `deploy` brought back, but for times of a model file that has since been replaced."""
    rows = []
    for file in sorted((bundle.path / TIMINGS_FOLDER).glob("*.json")):
        with suppress(AttnError):
            rows.append(timed_elsewhere(bundle, file))
    return rows


def timed_elsewhere(bundle: Bundle, file: str | os.PathLike[str]) -> Timed:
    """Read what `bench --json` printed on a device."""
    try:
        if Path(file).stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError("it is too large")
        result = benchmark.BenchResult.from_dict(json.loads(Path(file).read_bytes()))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise AttnError(
            f"{file} is not the output of `bench --json` ({first_line(error)}). Save that again."
        ) from None
    for variant in bundle.manifest.variants:
        if bundle.manifest.files[variant.file] == result.model_sha256:
            where = f"{result.board}, {result.core}, {result.runtime}, {result.threads} thread(s)"
            size = _megabytes(bundle, variant.file)
            return Timed(variant.name, where, size, result.latencies, result.emulated, result.waits)
    raise AttnError(
        f"{file} was measured on another model file than this bundle's. Run `bench --json` on it again."
    )
