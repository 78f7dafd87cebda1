"""A bundle under construction. Each model file is verified as it is added, in a child process."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attn_export.bundling.checker import checker_bytes
from attn_export.data.cases import cases_of, stored_cases
from attn_export.data.split import Split
from attn_export.diagnostics import Diagnostics
from attn_export.emulation.guest import check_emulated
from attn_export.inspection.model_file import ModelFile
from attn_export.inspection.reading import read_model
from attn_export.inspection.traps import runtimes_for
from attn_export.original import Original
from attn_export.recipe import Recipe
from attn_export.result import ExportResult, ModelResult
from attn_runtime import __version__, child, inputs, runtimes, vectors
from attn_runtime.arrays import Arrays, npz_bytes
from attn_runtime.errors import BAD_INPUT, AttnError
from attn_runtime.manifest import (
    CHECKER_FILE,
    DIAGNOSTICS_FILE,
    MANIFEST_FILE,
    TOKENIZER_FILE,
    VECTORS_FILE,
    Manifest,
    Variant,
)
from attn_runtime.parity import Case, Parity


def _roles(cases: list[Case]) -> dict[str, list[Arrays]]:
    return {
        vectors.INPUT: [case.inputs for case in cases],
        vectors.ORIGINAL: [case.expected for case in cases],
    }


class Draft:
    def __init__(
        self, folder: Path, format: str, original: Original, split: Split, source: dict[str, Any]
    ) -> None:
        self._folder, self.format, self._original, self._split, self._source = (
            folder,
            format,
            original,
            split,
            source,
        )
        self._hashes: dict[str, str] = {}
        self._variants: dict[str, Variant] = {}
        self._results: dict[str, ModelResult] = {}
        cases = cases_of(split.held_out, original)
        self._vectors = _roles(stored_cases(cases, original))
        self._held_out = folder.parent / "held_out.npz"
        self._held_out.write_bytes(vectors.pack(_roles(cases)))
        self._write(VECTORS_FILE, vectors.pack(self._vectors))
        self.first_sample = inputs.take_rows(cases[0].inputs, [0])

    def add(self, recipe: Recipe, content: bytes, diagnostics: Diagnostics) -> bool:
        """Add or replace a recipe's model file, and say whether it passes."""
        is_default = recipe.name == next(iter(self._variants), recipe.name)
        file = f"model.{self.format}" if is_default else f"model-{recipe.name}.{self.format}"
        self._write(file, content)
        if is_default:
            self._write(DIAGNOSTICS_FILE, npz_bytes(diagnostics.arrays))
        variant = self._variants[recipe.name] = _variant(recipe, file, read_model(content, file), diagnostics)
        parity = self._verify(variant)
        variant.parity.update(asdict(parity))
        self._results[recipe.name] = ModelResult(
            recipe.name,
            file,
            len(content),
            variant.runtimes,
            recipe.min_snr,
            parity,
            variant.sites,
            recipe.float_sites,
        )
        return parity.passed

    def result(self, destination: Path) -> ExportResult:
        models, original, split = tuple(self._results.values()), self._original, self._split
        limited = [
            f"{model.file} runs only on {', '.join(model.runtimes)}; `attn-export inspect` says why."
            for model in models
            if model.runtimes != runtimes.FOR_FORMAT[self.format]
        ]
        return ExportResult(
            passed=all(model.parity.passed for model in models),
            bundle=destination,
            source=original.description,
            samples_origin=split.origin,
            calibration_samples=split.calibrated,
            takes_text=bool(original.tokenizer),
            models=models,
            notes=(*original.notes, *split.notes, *limited),
        )

    def finish(self) -> None:
        self._write(VECTORS_FILE, vectors.pack(self._vectors))
        self._write(CHECKER_FILE, checker_bytes())
        if self._original.tokenizer:
            self._write(TOKENIZER_FILE, self._original.tokenizer.encode())
        self._write_manifest()

    def _write(self, name: str, content: bytes) -> None:
        (self._folder / name).write_bytes(content)
        self._hashes[name] = hashlib.sha256(content).hexdigest()

    def _write_manifest(self) -> None:
        original, split = self._original, self._split
        manifest = Manifest(
            format=self.format,
            exporter_version=__version__,
            source=self._source,
            samples={"origin": split.origin, "calibration": split.calibrated},
            signature=original.signature,
            task=original.task,
            variants=tuple(self._variants.values()),
            files=self._hashes,
        )
        (self._folder / MANIFEST_FILE).write_text(manifest.to_json())

    def _verify(self, variant: Variant) -> Parity:
        self._write_manifest()
        answers = self._folder.parent / "answers.npz"
        process = child.run_module(
            "attn_runtime.replay", *map(str, (self._folder, variant.name, self._held_out, answers))
        )
        if process.returncode == BAD_INPUT:
            raise AttnError(child.cause_of_death(process))
        if process.returncode:
            return Parity(failures=(f"the interpreter crashed ({child.cause_of_death(process)})",))
        self._vectors[variant.name] = vectors.unpack(answers.read_bytes())[variant.name]
        return Parity.from_dict(json.loads(process.stdout.splitlines()[-1]))

    def doubt_on_pi5(self, name: str) -> str | None:
        """Why a variant is not proved on a core with fp16 arithmetic, which this computer may lack."""
        self._write(VECTORS_FILE, vectors.pack(self._vectors))
        self._write_manifest()
        try:
            results = check_emulated(self._folder, "pi5", "bookworm", None, name)
        except AttnError as error:
            return str(error)
        return next((failure for result in results for failure in result.parity.failures), None)

    def remove(self, name: str) -> None:
        file = self._variants.pop(name).file
        (self._folder / file).unlink()
        del self._hashes[file], self._results[name]
        self._vectors.pop(name, None)


def _variant(recipe: Recipe, file: str, model: ModelFile, diagnostics: Diagnostics) -> Variant:
    allowed = runtimes_for(model)
    if not allowed:
        raise AttnError(
            f"no interpreter on a Pi could run the converted model. It has: {', '.join(model.kinds())}."
        )
    return Variant(
        name=recipe.name,
        file=file,
        runtimes=allowed,
        min_snr=recipe.min_snr,
        memory_bytes=model.memory_bytes(),
        recipe=asdict(recipe),
        sites=model.site_types(),
        quantization=model.integer_interface(),
        site_snr=diagnostics.site_snr,
    )
