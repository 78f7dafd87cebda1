"""Run a candidate file through the device's own code, in a child process, as interpreters can crash."""

import json
import signal
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from attn_export.boards.guest import check_emulated
from attn_export.bundle.coverage import coverage_of
from attn_export.bundle.draft import Candidate, Draft
from attn_export.bundle.stored_samples import levels_of, real_samples, stored_cases
from attn_export.firmware.needs import firmware_of
from attn_export.formats.memory import memory_bytes
from attn_export.formats.model_file import ModelFile
from attn_export.formats.reader import read_model, runtimes_for
from attn_export.integer.graph import IntegerPlan
from attn_export.planning.recipe import Recipe
from attn_export.progress import Progress
from attn_export.quantize.plan import Plan
from attn_export.validation.spool import Validation
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle import vectors
from attn_runtime.bundle.manifest import VECTORS_FILE, Variant
from attn_runtime.device import child
from attn_runtime.errors import AttnError
from attn_runtime.interpreters.runtimes import ONNXRUNTIME, TFLITE_MICRO
from attn_runtime.model import Model, load
from attn_runtime.verify.parity import Case, Parity

_NEED_1_17 = {"com.microsoft.MatMulNBits", "com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"}


def vectors_of(cases: Sequence[Case]) -> dict[str, list[Arrays]]:
    return {
        vectors.INPUT: [case.inputs for case in cases],
        vectors.ORIGINAL: [case.expected for case in cases],
    }


@contextmanager
def _scratch_bundle(draft: Draft, variant: Variant, content: bytes, packed: bytes) -> Iterator[Path]:
    """It holds the user's samples, so it is in a private folder, far from the bundle to be shared."""
    with tempfile.TemporaryDirectory(prefix="attn-export-") as folder:
        for name, one in draft.contents([variant], {variant.file: content, VECTORS_FILE: packed}).items():
            Path(folder, name).write_bytes(one)
        yield Path(folder)


def replay(
    mode: str, draft: Draft, variant: Variant, content: bytes, cases: Sequence[Case], *runtime: str
) -> tuple[Parity, list[Arrays]]:
    """The parity on these cases and, if `mode` is "record", this computer's answers."""
    with _scratch_bundle(draft, variant, content, vectors.pack(vectors_of(cases))) as folder:
        file = folder / VECTORS_FILE
        process = child.run_module(
            "attn_runtime.verify.replay", mode, str(folder), variant.name, str(file), *runtime
        )
        if process.returncode == -signal.SIGKILL:
            raise MemoryError
        if process.returncode > 0:
            raise AttnError(child.cause_of_death(process))
        if process.returncode:
            return Parity(failures=(f"the interpreter crashed ({child.cause_of_death(process)})",)), []
        answers = vectors.unpack(file.read_bytes())[variant.name] if mode == "record" else []
    return Parity.from_dict(json.loads(process.stdout.splitlines()[-1])), answers


@contextmanager
def loaded(draft: Draft, variant: Variant, content: bytes, threads: int | None = None) -> Iterator[Model]:
    """In this process, so only for a file that has run in a child."""
    first = [Case(inputs.take_rows(case.inputs, [0]), {}) for case in draft.cases]
    with _scratch_bundle(draft, variant, content, vectors.pack(vectors_of(first))) as folder:
        yield load(folder, threads=threads)


def scored(draft: Draft, one: Candidate, validation: Validation | None) -> Candidate:
    if validation is None or not one.parity.margins or "comparable" in one.parity.margins:
        return one
    with loaded(draft, one.variant, one.content) as model:
        score = validation.score(model)
    most, failures = draft.options.max_drop, one.parity.failures
    shortfall = None if most is None else score.shortfall(most)
    return replace(
        one, score=score, parity=replace(one.parity, failures=(*failures, *filter(None, [shortfall])))
    )


def described(draft: Draft, recipe: Recipe, content: bytes) -> tuple[Variant, ModelFile]:
    file = f"model.{draft.options.format}"
    model = read_model(content, file)
    allowed = runtimes_for(model)
    if not allowed:
        raise AttnError(
            f"no interpreter on a Pi could run the converted model. It has: {', '.join(model.kinds())}."
        )
    is_resized = draft.original.signature.is_free or draft.original.signature.only_streams
    variant = Variant(
        name=recipe.name,
        file=file,
        runtimes=allowed,
        min_snr=recipe.min_snr,
        memory_bytes=memory_bytes(
            model, draft.original.tokenizer, is_resized, bool(draft.original.longest_sample)
        ),
        recipe=asdict(recipe),
        sites=model.site_types(),
        quantization=model.integer_interface(),
        integer_types={one.name: one.dtype for one in model.inputs if one.scales and one.dtype != "int8"},
        multiply_adds=sum(cost.multiply_adds for cost in draft.survey.costs),
        oldest={ONNXRUNTIME: "1.17"} if _NEED_1_17 & set(model.kinds()) else {},
        levels=levels_of(draft) if recipe.half_arithmetic else {},
    )
    return variant, model


def verify(draft: Draft, recipe: Recipe, plan: Plan | IntegerPlan, content: bytes) -> Candidate:
    variant, model = described(draft, recipe, content)
    coverage = coverage_of(draft.survey, plan, model)
    variant = replace(variant, coverage=asdict(coverage))
    if isinstance(plan, IntegerPlan):
        variant = replace(variant, bounds=plan.bounds, room=plan.room)
    parity, _ = replay("gate", draft, variant, content, draft.cases)
    firmware = None
    if isinstance(plan, IntegerPlan) and model.format == "tflite" and parity.passed:
        firmware = firmware_of(model, content)
        variant = replace(variant, suits_micro=not firmware.obstacles)
        if firmware.is_measured:
            on_micro, _ = replay("gate", draft, variant, content, draft.cases, TFLITE_MICRO)
            parity = replace(parity, failures=tuple(f"on TFLite Micro, {one}" for one in on_micro.failures))
    variant = replace(variant, parity=asdict(parity))
    return Candidate(recipe, plan, content, variant, parity, coverage, firmware)


def _failure_on_pi5(draft: Draft, one: Candidate) -> str | None:
    """Why a file is not proved on a core with fp16 arithmetic, which this computer may lack."""
    cases = stored_cases(draft, real_samples(draft), one.variant.levels)
    try:
        _, answers = replay("record", draft, one.variant, one.content, cases)
        packed = vectors.pack(vectors_of(cases) | {one.variant.name: answers})
        with _scratch_bundle(draft, one.variant, one.content, packed) as folder:
            results = check_emulated(folder, "pi5", "bookworm", None, None)
    except AttnError as error:
        return str(error)
    return next((failure for result in results for failure in result.parity.failures), None)


def chosen_files(
    draft: Draft, candidates: Iterable[Candidate], progress: Progress
) -> tuple[list[Candidate], list[str]]:
    """The files to publish, the default first, and notes. Candidates are built only as they are read."""
    files: list[Candidate] = []
    notes = []
    for one in candidates:
        reason = None
        if one.recipe.half_arithmetic and not one.parity.passed:
            reason = "it misses the threshold even on this computer."
        elif one.recipe.half_arithmetic and not files:  # `tune` proves any other on the device before use
            progress.say("Verifying on an emulated Pi 5")
            reason = _failure_on_pi5(draft, one)
        if reason:
            notes.append(f"fp16 arithmetic is not used, as it was not proved on a Pi 5: {reason}")
            continue
        files.append(one)
        if not draft.options.variants:
            break
    if draft.options.precision not in ("float32", files[0].recipe.precision):
        why = "".join(f"; {', '.join(one.layers[:3])}: {one.reason}" for one in files[0].coverage.leftovers)
        notes.append(
            f"Nothing in this model could be made {draft.options.precision}, so the file is float32{why}."
        )
    return files, notes
