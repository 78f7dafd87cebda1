"""The lengths that a text checkpoint takes."""

from __future__ import annotations

from attn_export.options import TEXT_LENGTHS, Options
from attn_runtime.bundle.signature import SEQ, Axis

MAX_FREE_LENGTH = 512


def text_axis(options: Options, limit: int) -> Axis:
    """For a model with exact padding and `limit` positions. Lengths that the user names stay static."""
    if options.lengths:
        return Axis(SEQ, options.lengths, pads=True)
    limit = min(limit, MAX_FREE_LENGTH)
    return Axis(SEQ, (*(length for length in TEXT_LENGTHS if length < limit), limit), pads=True, is_free=True)
