"""Build a bundle's original again, to compare the two on new data."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from attn_export.bundling.provenance import recorded_options, recorded_source
from attn_export.console import silenced
from attn_export.data.reading import Data, open_data
from attn_runtime import device, vectors
from attn_runtime.bundle import Bundle
from attn_runtime.checking import CheckResult
from attn_runtime.errors import AttnError
from attn_runtime.model import load
from attn_runtime.parity import Case, compare, compare_stream

if TYPE_CHECKING:
    from attn_export.lowering.sites import Site
    from attn_export.original import Original

SAME_ORIGINAL_DB = 70.0


def rebuild(bundle: Bundle, source: Any, data: Data | None) -> tuple[Original, list[Site]]:
    """The bundle's original, proved to be the same by its recorded answers."""
    source = recorded_source(bundle) if source is None else source
    from attn_export.data.samples import in_batches
    from attn_export.lowering.survey import survey
    from attn_export.sources.opening import open_source

    recorded, signature = vectors.read(bundle), bundle.manifest.signature
    example = Data("the bundle's vectors", recorded[vectors.INPUT][-1], iter(()))
    original, sites = survey(
        open_source(source, recorded_options(bundle), data if data and data.is_text else example)
    )
    cases = list(map(Case, recorded[vectors.INPUT], recorded[vectors.ORIGINAL]))
    if original.signature == signature:
        answers = [in_batches(original, original.judge or original.forward, case.inputs) for case in cases]
        if compare(signature, original.task, cases, answers, SAME_ORIGINAL_DB).passed:
            return original, sites
    raise AttnError(
        f"the source does not give the answers recorded in {bundle.path}, "
        "so it has changed since the export. "
        "Name the original with --source, or export again."
    )


def check_data(
    bundle: str | os.PathLike[str], data: Any, *, source: Any = None, **loading: Any
) -> CheckResult:
    """Compare a bundle with its original on `data`. `loading` goes to `attn_runtime.load`."""
    model, opened = load(bundle, **loading), open_data(data)
    with silenced():
        original, _ = rebuild(model.bundle, source, opened)
        from attn_export.data.samples import batches_of, samples_of

        notes: list[str] = []
        batches = batches_of(samples_of(opened, original, notes), original)
        pairs = ((Case(batch, original.expected(batch)), model.run(batch)) for batch in batches)
        parity = compare_stream(model.signature, model.task, pairs, model.variant.min_snr)
    origin = "; ".join([opened.label, *notes])
    return CheckResult(
        parity.passed,
        model.variant.name,
        model.runtime,
        device.describe().core,
        model.variant.min_snr,
        origin,
        parity,
        {},
    )
