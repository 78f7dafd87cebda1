"""The export, from source to published bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attn_export import budget
from attn_export.bundling import publishing
from attn_export.bundling.draft import Draft
from attn_export.bundling.provenance import describe_source
from attn_export.calibration import calibrate
from attn_export.console import Progress
from attn_export.data.cases import cases_of
from attn_export.data.reading import Data
from attn_export.data.samples import batches_of
from attn_export.data.split import Split
from attn_export.diagnostics import diagnose
from attn_export.formats.converting import convert
from attn_export.lowering.sites import Site, make_plan
from attn_export.lowering.survey import survey
from attn_export.options import Options
from attn_export.original import Original
from attn_export.quantize.statistics import Moments
from attn_export.recipe import Recipe, recipes_for
from attn_export.result import ExportResult, ParityError
from attn_export.sources.opening import open_source


def run(source: Any, options: Options, data: Data | None, progress: Progress) -> ExportResult:
    original, sites = survey(open_source(source, options, data))
    destination = publishing.destination(options, original.name)
    recipes = recipes_for(options, original.one_scale_is_safe)

    split = Split(data, original, options.seed)
    samples = progress.over(split.calibration(), "Calibrating") if data else split.calibration()
    calibrated_sites = sites if any(recipe.is_quantized for recipe in recipes) else []
    seen = calibrate(original, calibrated_sites, batches_of(samples, original), options.seed)

    with publishing.staging(destination) as folder:
        draft = Draft(
            folder,
            options.format,
            original,
            split,
            describe_source(source, options, original.description, destination),
        )
        for recipe in recipes:
            _add_variant(draft, original, sites, seen, recipe, split, progress)
        result = draft.result(destination)
        if not result.passed:
            raise ParityError(result)
        draft.finish()
        publishing.publish(folder, destination)
    return result


def _add_variant(
    draft: Draft,
    original: Original,
    sites: Sequence[Site],
    seen: Mapping[str, Moments],
    recipe: Recipe,
    split: Split,
    progress: Progress,
) -> None:
    """Convert and verify; after a miss, try again with the sites that cause most error kept in float."""
    plan = make_plan(progress.over(sites, f"Planning {recipe.name}"), seen, recipe)
    attempts = budget.attempts(
        original, sites, seen, recipe, plan, lambda: cases_of(split.tuning, original, False), progress
    )
    for recipe, plan in attempts:
        progress.say("Converting")
        content = convert(draft.format, original, sites, plan)
        progress.say("Verifying")
        if draft.add(recipe, content, diagnose(original, sites, seen, recipe, plan, draft.first_sample)):
            return
