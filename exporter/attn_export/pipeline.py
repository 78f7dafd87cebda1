"""The export, from source to published bundle. Each stage takes frozen values and returns one."""

from contextlib import closing
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Any

from attn_export.bundle import atomic_write
from attn_export.bundle.assembly import assemble
from attn_export.bundle.destination import destination_for
from attn_export.bundle.draft import Candidate, draft_bundle
from attn_export.bundle.footprint import footprints
from attn_export.bundle.provenance import origin_of, remember_score
from attn_export.bundle.result import ExportResult, ParityError
from attn_export.bundle.verification import chosen_files, scored, verify
from attn_export.data.dataset import Data
from attn_export.formats.converter import convert
from attn_export.formats.diagnosis import naming_the_layer
from attn_export.model.patches import preserved
from attn_export.options import Options
from attn_export.planning import budget, integer
from attn_export.planning.calibration import calibrate
from attn_export.planning.planner import draft_plan, recipes_for
from attn_export.planning.recipe import Recipe
from attn_export.progress import Progress
from attn_export.quantize.spill import spilling
from attn_export.sites.survey import take_survey
from attn_export.sources.loader import open_source
from attn_export.streaming.entries import with_stream
from attn_export.validation.spool import Validation
from attn_runtime.device import system


def run(
    source: Any, options: Options, data: Data | None, labelled: Data | None, progress: Progress
) -> ExportResult:
    with (
        preserved(source),
        closing(open_source(source, options, data)) as original,
        spilling(original.weight_count),
        TemporaryFile() as spool,
    ):
        progress.say("Tracing the model")
        survey = take_survey(original)
        if options.stream or original.signature.only_streams:
            survey = with_stream(survey, draft_plan(survey, {}))
        origin = origin_of(source, options, original)
        destination = destination_for(options, origin, original)
        validation = (
            Validation(spool, survey.original, labelled, options.label_column, progress) if labelled else None
        )
        calibration = calibrate(survey, data, options, progress)
        unrounded = draft_plan(survey, calibration.seen)
        progress.say("Running the original")
        system.release_free_memory()  # TensorFlow leaves hundreds of megabytes of freed tensors behind
        draft = draft_bundle(options, origin, survey, calibration.split, unrounded)

        def build(asked: Recipe) -> Candidate:
            system.release_free_memory()
            attempts = (
                integer.attempts(survey, unrounded, asked, calibration.samples, progress)
                if calibration.samples
                else budget.attempts(
                    survey, unrounded, asked, calibration.split.tuning, options.max_drop is not None, progress
                )
            )
            for recipe, plan in attempts:
                with naming_the_layer(options.format, survey, plan):
                    progress.say("Converting")
                    content = convert(options.format, survey, plan, recipe.half_arithmetic)
                    progress.say("Verifying")
                    candidate = verify(draft, recipe, plan, content)
                if candidate.parity.passed:
                    candidate = scored(draft, candidate, validation)
                if candidate.parity.passed:
                    break
            return candidate if candidate.score else scored(draft, candidate, validation)

        files, notes = chosen_files(
            draft, map(build, recipes_for(options, unrounded, survey.original)), progress
        )
        notes += validation.notes_beside(calibration.split.digests) if validation else []
        result = draft.result(files, notes, destination.path)
        if not result.passed:
            raise ParityError(result)
        contents = assemble(draft, files)
        if options.timing:
            own, in_float = footprints(draft, files[0], progress)
            result = replace(result, footprint=own, float_footprint=in_float)
        atomic_write.publish(contents, destination)
        remember_score(destination.path, result.score)
    return result
