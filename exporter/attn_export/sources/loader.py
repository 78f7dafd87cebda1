"""From whatever the user named to an `Original`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from attn_export.data.dataset import Data
from attn_export.model.original import Original
from attn_export.options import Options
from attn_export.sources import archives, single_layer
from attn_export.sources.hub.loader import open_checkpoint
from attn_export.sources.keras import files, models, user_code
from attn_export.sources.metadata import with_images, with_labels
from attn_export.sources.names import kind_of, stem_of
from attn_runtime.errors import AttnError


def open_source(source: Any, options: Options, data: Data | None) -> Original:
    # Some sources take their shapes from the data, and photographs have none until they are prepared.
    original = _open(source, options, None if data and data.is_images else data)
    try:
        original = with_images(original, options.pixel_range)
        return with_labels(original, options.labels) if options.labels else original
    except BaseException:
        original.close()
        raise


def _open(source: Any, options: Options, data: Data | None) -> Original:
    kind = kind_of(source)
    if kind != "keras" and (options.custom_objects is not None or options.standard_attention):
        raise AttnError(
            "--custom-objects and --standard-attention are for .keras and .h5 files. Leave them out."
        )
    if kind == "standard":
        return single_layer.standard_example(options, data)
    if kind in ("folder", "hub"):
        return open_checkpoint(str(source), options, data)
    if kind == "object":
        return models.from_object(source, options, data)
    notes: tuple[str, ...] = ()
    if kind == "archive":
        weights, notes = archives.read_attention(Path(source), options)
        original = single_layer.from_weights(weights, options, data)
    elif kind == "keras":
        original = files.open_file(Path(source), options, data)
    else:
        original = models.from_object(user_code.named_object(str(source)), options, data)
    description = f"{Path(source).name}: {original.description}"
    return replace(original, name=stem_of(source), description=description, notes=(*notes, *original.notes))
