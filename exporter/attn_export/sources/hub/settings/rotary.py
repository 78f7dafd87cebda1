"""The frequencies of a checkpoint's rotary positions."""

from typing import Any

import numpy as np

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.settings.config import FULL, SLIDING
from attn_runtime.arrays import Array

_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def frequencies_of(
    checkpoint: Checkpoint,
    depth: int,
    theta_key: str = "rope_theta",
    theta: float = 10_000,
    layer_type: str | None = None,
    is_scaled: bool = True,
) -> Array:
    """[depth / 2], in radians a position.

    transformers 4 writes the base as `theta_key`, and a rope_scaling that holds for the layers that are
    `is_scaled`. transformers 5 writes both into rope_parameters, by `layer_type` if the family has two.
    """
    if depth % 2:
        raise checkpoint.unsupported(f"rotary positions on heads of depth {depth}", "even depths are")
    stated = checkpoint.config.get("rope_parameters") or {}
    scaling = checkpoint.config.get("rope_scaling") if is_scaled else None
    if layer_type:
        if not (isinstance(stated, dict) and stated.keys() <= {FULL, SLIDING}):
            raise checkpoint.unsupported(f"rope_parameters = {stated!r:.60}", "a set for each layer type is")
        stated = stated.get(layer_type) or {}
        if isinstance(stated, dict) and isinstance(scaling, dict):
            scaling = stated | scaling
    kind, given = _settings(checkpoint, scaling or stated, checkpoint.config.get(theta_key, theta))
    plain = given["rope_theta"] ** -(np.arange(0, depth, 2) / depth)
    if kind == "llama3":
        # Pairs that turn often within the context of training keep their pace, and the slow ones are slowed.
        turns = given["original_max_position_embeddings"] * plain / (2 * np.pi)
        kept = np.interp(turns, [given["low_freq_factor"], given["high_freq_factor"]], [0, 1])
        return plain * (kept + (1 - kept) / given["factor"])
    return plain / given.get("factor", 1)


def _settings(checkpoint: Checkpoint, stated: Any, theta: Any) -> tuple[str, dict[str, float]]:
    if not isinstance(stated, dict):
        raise checkpoint.unsupported(f"the rope settings {stated!r:.60}", "only a JSON object of them is")
    kind = str(stated.get("rope_type", stated.get("type", "default")))
    if kind not in _SCALINGS:
        raise checkpoint.unsupported(f"the rope scaling {kind!r:.60}", f"{', '.join(_SCALINGS)} are")
    keys = ("rope_theta", *_SCALINGS[kind])
    for key, value in stated.items():
        if key not in (*keys, "rope_type", "type") and (key, value) != ("partial_rotary_factor", 1):
            raise checkpoint.unsupported(f"the rope setting {key} = {value!r:.40}", f"{', '.join(keys)} are")
    given = {"rope_theta": theta} | stated
    return kind, {key: checkpoint.positive_number(key, given.get(key)) for key in keys}
