"""`export`: check what can be checked cheaply, then hand over to the pipeline."""

from __future__ import annotations

from typing import Any

from attn_export.console import silenced
from attn_export.data.reading import open_data
from attn_export.options import (
    STANDARD_BATCH,
    STANDARD_HEADS,
    STANDARD_WIDTH,
    Options,
    require_divisible,
    require_scores_fit,
)
from attn_export.result import ExportResult
from attn_export.sources.naming import kind_of


def export(source: Any = None, *, progress: bool = False, **options: Any) -> ExportResult:
    """Export a Keras layer or model, a file or a Hugging Face id as a verified bundle.

    The keywords are the fields of `Options`. Raises `ParityError` if the converted model does not
    match the original and `AttnError` for bad input; either way an earlier bundle stays as it was.
    """
    chosen = Options(**options)
    is_standard = kind_of(source) == "standard"
    if is_standard:
        require_divisible(chosen.d_model or STANDARD_WIDTH, chosen.heads or STANDARD_HEADS)
    if chosen.lengths:
        heads, batch = (STANDARD_HEADS, STANDARD_BATCH) if is_standard else (1, 1)
        require_scores_fit(chosen.batch or batch, chosen.heads or heads, chosen.lengths[-1])
    data = None if chosen.calibration is None else open_data(chosen.calibration)
    with silenced(progress) as reporter:
        reporter.say("Reading the source")
        from attn_export import pipeline  # imports TensorFlow, which takes seconds

        return pipeline.run(source, chosen, data, reporter)
