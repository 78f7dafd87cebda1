"""A bundle before it is written: what all its model files share, and each candidate file."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from attn_export.bundle.coverage import Coverage
from attn_export.bundle.provenance import Origin
from attn_export.bundle.result import ExportResult, ModelResult
from attn_export.data.cases import cases_of, for_every_graph, with_longest
from attn_export.data.split import MADE_UP, Split
from attn_export.firmware.needs import Firmware
from attn_export.integer.graph import IntegerPlan
from attn_export.model.original import Original
from attn_export.options import Options
from attn_export.planning.recipe import Recipe
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_export.validation.score import Score
from attn_runtime import __version__
from attn_runtime.bundle.manifest import MANIFEST_FILE, TOKENIZER_FILE, Manifest, Samples, Variant
from attn_runtime.bundle.task import Text
from attn_runtime.interpreters import runtimes
from attn_runtime.verify.parity import Case, Parity


@dataclass(frozen=True)
class Candidate:
    """A model file, and how it did on the held-out samples."""

    recipe: Recipe
    plan: Plan | IntegerPlan
    content: bytes
    variant: Variant
    parity: Parity
    coverage: Coverage
    firmware: Firmware | None
    score: Score | None = None


@dataclass(frozen=True)
class Draft:
    options: Options
    origin: Origin
    survey: Survey
    split: Split
    unrounded: Plan
    cases: tuple[Case, ...]  # the held-out samples, with the original's answers

    @property
    def original(self) -> Original:
        return self.survey.original

    @property
    def stored_origin(self) -> str:
        return self.split.origin if self.options.keep_samples else MADE_UP

    def file_name(self, files: Sequence[Candidate], one: Candidate) -> str:
        return f"model{'' if one is files[0] else '-' + one.recipe.name}.{self.options.format}"

    def contents(self, variants: Sequence[Variant], files: Mapping[str, bytes]) -> dict[str, bytes]:
        """These files as a whole bundle, with the manifest last."""
        original, split = self.original, self.split
        files = {**files, **({TOKENIZER_FILE: original.tokenizer.encode()} if original.tokenizer else {})}
        manifest = Manifest(
            format=self.options.format,
            exporter_version=__version__,
            source=self.origin.shared,
            samples=Samples(split.origin, split.calibration, self.stored_origin),
            entries=(original.signature, *original.stream),
            task=original.task,
            variants=tuple(variants),
            files={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        )
        return {**files, MANIFEST_FILE: manifest.to_json().encode()}

    def result(self, files: Sequence[Candidate], notes: Sequence[str], bundle: Path) -> ExportResult:
        models = tuple(
            ModelResult(
                one.recipe.name,
                self.file_name(files, one),
                len(one.content),
                one.variant.runtimes,
                one.recipe.min_snr,
                one.parity,
                one.variant.sites,
                one.recipe.float_sites,
                one.coverage,
                one.variant.room,
                one.plan.noisiest if isinstance(one.plan, IntegerPlan) else None,
                one.firmware,
                one.score,
            )
            for one in files
        )
        limited = [
            f"On a Pi, {model.file} runs only on {', '.join(model.runtimes)}; `attn-export inspect` says why."
            for model in models
            if model.runtimes != runtimes.FOR_FORMAT[self.options.format]
        ]
        return ExportResult(
            passed=all(model.parity.passed for model in models),
            bundle=bundle,
            source=self.original.description,
            samples_origin=self.split.origin,
            calibration_samples=self.split.calibration,
            holds_samples=self.stored_origin != MADE_UP,
            takes_text=isinstance(self.original.task.preprocessor, Text),
            models=models,
            notes=(*self.original.notes, *self.split.notes, *notes, *limited),
            score=models[0].score,
        )


def draft_bundle(options: Options, origin: Origin, survey: Survey, split: Split, unrounded: Plan) -> Draft:
    original = survey.original
    cases = cases_of(for_every_graph(with_longest(split.held_out, original), original.signature), original)
    return Draft(options, origin, survey, split, unrounded, tuple(cases))
