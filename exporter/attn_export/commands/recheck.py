"""Build a bundle's original again, to compare the two on new data."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from attn_export.bundle.provenance import recorded_options, recorded_source
from attn_export.data.dataset import Data, open_data, require_table
from attn_export.options import CustomObjects
from attn_export.progress import Progress
from attn_export.sources.names import kind_of
from attn_export.validation.score import Score, score_text
from attn_runtime.bundle import vectors
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.signature import Signature
from attn_runtime.commands import display
from attn_runtime.errors import AttnError
from attn_runtime.model import load
from attn_runtime.verify.device_check import CheckResult, compare_model
from attn_runtime.verify.parity import Case, compare

if TYPE_CHECKING:
    from attn_export.model.original import Forward, Tensors
    from attn_export.sites.survey import Survey

SAME_ORIGINAL_DB = 70.0


def _interface(signature: Signature) -> list[tuple[str, tuple[Any, ...]]]:
    return [(spec.dtype, spec.shape) for spec in (*signature.inputs, *signature.outputs)]


def _with_bundle_names(signature: Signature, own: Signature, forward: Forward) -> Forward:
    """Keras numbers unnamed layers as they are made, so names may differ each time that a model is built."""

    def renamed(given: Tensors) -> Tensors:
        outputs = forward(
            {new.name: given[old.name] for old, new in zip(signature.inputs, own.inputs, strict=True)}
        )
        return {old.name: outputs[new.name] for old, new in zip(signature.outputs, own.outputs, strict=True)}

    return renamed


@contextmanager
def rebuilt(
    bundle: Bundle, source: Any, custom_objects: CustomObjects, data: Data | None
) -> Iterator[Survey]:
    """The bundle's original, proved to be the same by its recorded answers."""
    source = recorded_source(bundle) if source is None else source
    from attn_export.data.cases import answers_to
    from attn_export.model.patches import preserved
    from attn_export.sites.survey import take_survey
    from attn_export.sources.loader import open_source

    recorded, signature = vectors.read(bundle), bundle.manifest.signature
    example = Data("the bundle's vectors", recorded[vectors.INPUT][-1], iter(()))
    is_standard = kind_of(source) == "keras" and bundle.manifest.source.options.get(
        "standard_attention", False
    )
    options = recorded_options(bundle, custom_objects=custom_objects, standard_attention=is_standard)
    shown = data if data and data.is_text else example
    with preserved(source), closing(open_source(source, options, shown)) as original:
        if _interface(original.signature) == _interface(signature):
            # The bundle says which lengths the file takes; the comparison is to show whether it is right.
            convertible, forward = (
                _with_bundle_names(signature, original.signature, one)
                for one in (original.forward, original.judge or original.forward)
            )
            survey = take_survey(
                replace(
                    original,
                    signature=signature,
                    task=bundle.manifest.task,
                    forward=convertible,
                    judge=forward,
                )
            )
            cases = map(Case, recorded[vectors.INPUT], recorded[vectors.ORIGINAL], strict=True)
            pairs = ((case, answers_to(case, survey.original, forward)) for case in cases)
            if compare(signature, bundle.manifest.task, pairs, SAME_ORIGINAL_DB, allowances={}).passed:
                yield survey
                return
    raise AttnError(
        f"the source does not give the answers recorded in {bundle.path}, "
        "so it has changed since the export. Name the original with --source, or export again."
    )


@dataclass(frozen=True)
class DataCheck(CheckResult):
    score: Score | None = None  # if the data has labels


def data_check_text(result: DataCheck) -> str:
    return display.check_text(result) + (f"\n  {score_text(result.score)}" if result.score else "")


def check_data(
    bundle: str | os.PathLike[str],
    data: Any,
    *,
    column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    source: Any = None,
    custom_objects: CustomObjects = None,
    runtime: str | None = None,
    threads: int | None = None,
    variant: str | None = None,
    progress: bool = False,
) -> DataCheck:
    """Compare a bundle with its original on `data`, and score both if that has labels."""
    model, opened = load(bundle, runtime=runtime, threads=threads, variant=variant), open_data(data, column)
    require_table(column, opened)
    notes: list[str] = []
    with rebuilt(model.bundle, source, custom_objects, opened) as survey:
        from attn_export.validation.comparison import Comparison

        original = replace(survey.original, stream=model.bundle.manifest.entries[1:])
        comparison = Comparison(model, original, opened, label_column, notes)
        parity, score = compare_model(model, comparison.pairs(Progress(progress))), comparison.score()
    origin = "; ".join([opened.label, *(note.rstrip(".") for note in notes)])
    return DataCheck(**vars(CheckResult.of(model, origin, parity, {})), score=score)
