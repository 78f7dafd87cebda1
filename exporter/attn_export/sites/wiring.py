"""Read from a traced graph which site feeds which projection, and which ones see the model's raw input."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras

from attn_export.model.original import Original
from attn_export.model.tracing import Recording, operation_types, origin
from attn_export.quantize.plan import Wiring
from attn_export.sites.costs import PRODUCTS
from attn_export.sites.site import Read, Site
from attn_runtime.bundle.signature import Role

_STANDARDISING = (keras.layers.BatchNormalization, keras.layers.Embedding, keras.layers.Normalization)
_SHAPES = {"Shape", "Size", "Rank"}
_LEARNED, _RAW = "learned", "raw"


def _raw_operations(recording: Recording, original: Original) -> set[Any]:
    """Those whose result still holds a float input's own units."""
    roles = {spec.name: spec.role for spec in original.signature.inputs}
    holds: dict[Any, set[str]] = defaultdict(set)
    for name, tensor in recording.inputs.items():
        holds[tensor.op] = {_RAW} if roles[name] is Role.VALUES else set()
    for operation, path in recording.owners.items():
        layer, inherited = recording.layers[path], set().union(*(holds[one.op] for one in operation.inputs))
        if not inherited or operation.type in _SHAPES:
            continue
        if isinstance(layer, _STANDARDISING) or not PRODUCTS.isdisjoint(operation_types(operation)):
            inherited = {_LEARNED}
        elif isinstance(layer, keras.layers.LayerNormalization) and _LEARNED in inherited:
            inherited = {_LEARNED}  # a transformer's residual stream; a norm of the bare input stays raw
        holds[operation] = inherited
    return {operation for operation, kinds in holds.items() if _RAW in kinds}


def wiring_of(
    recording: Recording, original: Original, sites: Sequence[Site], reads: Sequence[Read]
) -> Wiring:
    makers = {
        origin(keras.tree.flatten(use.result)[0]): site.path
        for site in sites
        for use in recording.uses[site.path]
    }
    feeders = defaultdict(set)
    for read in reads:
        feeders[read.name].add(
            makers.get(origin(read.tensor)) if read.is_direct and origin(read.tensor) else None
        )
    raw = set() if original.is_one_layer else _raw_operations(recording, original)
    return Wiring(
        {name: one for name, found in feeders.items() for one in found if one and len(found) == 1},
        frozenset(read.name for read in reads if origin(read.tensor) in raw),
    )
