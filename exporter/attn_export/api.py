"""`export`: check what can be checked cheaply, then hand over to the pipeline."""

import os
from collections.abc import Sequence
from typing import Any

from attn_export.bundle.result import ExportResult
from attn_export.data.dataset import open_data, require_table
from attn_export.options import (
    STANDARD_BATCH,
    STANDARD_HEADS,
    STANDARD_WIDTH,
    CustomObjects,
    Options,
    require_divisible,
    require_scores_fit,
)
from attn_export.progress import Progress
from attn_export.sources.hub import registry
from attn_export.sources.hub.architecture import Decoder
from attn_export.sources.hub.capacity import require_room
from attn_export.sources.names import kind_of
from attn_runtime.errors import AttnError


def export(
    source: Any = None,
    *,
    format: str = "tflite",
    precision: str = "float32",
    out: str | os.PathLike[str] | None = None,
    calibration: Any = None,
    column: str | Sequence[str] | None = None,
    validation: Any = None,
    label_column: str | None = None,
    max_drop: float | None = None,
    heads: int | None = None,
    d_model: int | None = None,
    batch: int | None = None,
    seq_len: int | Sequence[int] | None = None,
    seed: int = 0,
    layer: str | int | None = None,
    padding_mask: bool = False,
    causal: bool = False,
    stream: bool | None = None,
    attention_weights: bool = True,
    min_snr: float | None = None,
    activations: int | None = None,
    target: str | None = None,
    variants: bool = False,
    keep_samples: bool = False,
    custom_objects: CustomObjects = None,
    standard_attention: bool = False,
    labels: Sequence[str] | None = None,
    pixel_range: Sequence[float] | None = None,
    timing: bool = False,
    progress: bool = False,
) -> ExportResult:
    """Export a Keras layer or model, a file or a Hugging Face id as a verified bundle.

    The keywords are the command's flags. Raises `ParityError` if the converted model does not
    match the original or loses more than `max_drop`, and `AttnError` for bad input. Either way an
    earlier bundle stays as it was.
    """
    chosen = Options(
        **{name: value for name, value in locals().items() if name not in ("source", "column", "progress")}
    )
    kind = kind_of(source)
    is_standard = kind == "standard"
    if is_standard:
        require_divisible(chosen.d_model or STANDARD_WIDTH, chosen.heads or STANDARD_HEADS)
    if chosen.lengths:
        heads, batch = (STANDARD_HEADS, STANDARD_BATCH) if is_standard else (1, 1)
        require_scores_fit(chosen.batch or batch, chosen.heads or heads, chosen.lengths[-1])
    if chosen.is_integer_only and kind in ("folder", "hub") and layer is None:
        raise AttnError(
            "--integer-only takes a Keras model, or one --layer of a checkpoint. "
            "Export a whole checkpoint with --int8."
        )
    data = None if chosen.calibration is None else open_data(chosen.calibration, column)
    labelled = None if validation is None else open_data(validation, column, "the validation data")
    require_table(column, data, labelled)
    reporter = Progress(progress)
    reporter.say("Reading the source")
    if kind in ("folder", "hub"):
        with registry.opened(str(source)) as checkpoint:
            model = registry.describe(checkpoint, is_whole=chosen.layer is None)  # so that a refusal is quick
            if isinstance(model, Decoder) and chosen.layer is None:
                require_room(checkpoint, model, chosen)
    from attn_export import pipeline  # imports TensorFlow, which takes seconds

    return pipeline.run(source, chosen, data, labelled, reporter)
