"""The lengths that a text model takes."""

from __future__ import annotations

from attn_export.options import TEXT_LENGTHS, Options
from attn_runtime.bundle.signature import SEQ, Axis


def text_axis(options: Options, limit: int) -> Axis:
    """For a model with exact padding and `limit` positions."""
    lengths = options.lengths or tuple(sorted({min(length, limit) for length in TEXT_LENGTHS}))
    return Axis(SEQ, lengths, pads=True)
