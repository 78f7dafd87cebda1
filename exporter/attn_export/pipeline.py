"""The export, from source to published bundle."""

from __future__ import annotations

from typing import Any

from attn_export.building import Builder
from attn_export.bundling import publishing
from attn_export.bundling.draft import Draft
from attn_export.bundling.provenance import describe_source
from attn_export.calibration import calibrate
from attn_export.console import Progress
from attn_export.data.reading import Data
from attn_export.data.samples import batches_of
from attn_export.data.split import Split
from attn_export.lowering.survey import survey
from attn_export.options import Options
from attn_export.recipe import recipes_for
from attn_export.result import ExportResult, ParityError
from attn_export.sources.opening import open_source


def run(source: Any, options: Options, data: Data | None, progress: Progress) -> ExportResult:
    original, sites = survey(open_source(source, options, data))
    destination = publishing.destination(options, original.name)
    recipes = recipes_for(options)

    split = Split(data, original, options.seed)
    samples = progress.over(split.calibration(), "Calibrating") if data else split.calibration()
    calibrated_sites = sites if recipes[0].is_quantized else []
    seen = calibrate(original, calibrated_sites, batches_of(samples, original), options.seed)
    if not seen:
        split.calibrated = 0  # the samples were read, but shaped nothing
    if data and calibrated_sites and not seen:
        split.notes.append(
            "The data is too little to calibrate on, so it only checked parity. Give more samples."
        )

    provenance = describe_source(source, options, original.description, destination)
    with publishing.staging(destination) as folder:
        draft = Draft(folder, options.format, original, split, provenance)
        Builder(draft, original, sites, seen, split, progress).add_all(recipes, keep_every=options.variants)
        result = draft.result(destination)
        if not result.passed:
            raise ParityError(result)
        draft.finish()
        publishing.publish(folder, destination)
    return result
