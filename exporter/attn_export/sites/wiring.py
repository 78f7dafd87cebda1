"""Read from a traced graph which site feeds which projection, and which ones see the model's raw input."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from attn_export.model.dataflow import SHAPES
from attn_export.model.original import Original, Tensor
from attn_export.model.tracing import Recording, ancestors, operation_types, origin
from attn_export.quantize.plan import Wiring
from attn_export.sites.costs import PRODUCTS
from attn_export.sites.norm import NormSite
from attn_export.sites.site import Read, Site
from attn_runtime.bundle.signature import Role

_STANDARDISING = (keras.layers.BatchNormalization, keras.layers.Embedding, keras.layers.Normalization)
_LEARNED, _RAW = "learned", "raw"


def _raw_operations(recording: Recording, original: Original) -> set[Any]:
    """Those whose result still holds a float input's own units."""
    roles = {spec.name: spec.role for spec in original.signature.inputs}
    holds: dict[Any, set[str]] = defaultdict(set)
    for name, tensor in recording.inputs.items():
        holds[tensor.op] = {_RAW} if roles[name] is Role.VALUES else set()
    for operation, path in recording.owners.items():
        layer, inherited = recording.layers[path], set().union(*(holds[one.op] for one in operation.inputs))
        if not inherited or operation.type in SHAPES:
            continue
        if isinstance(layer, _STANDARDISING) or not PRODUCTS.isdisjoint(operation_types(operation)):
            inherited = {_LEARNED}
        elif isinstance(layer, keras.layers.LayerNormalization) and _LEARNED in inherited:
            inherited = {_LEARNED}  # a transformer's residual stream; a norm of the bare input stays raw
        holds[operation] = inherited
    return {operation for operation, kinds in holds.items() if _RAW in kinds}


def _readers(recording: Recording, tensor: Tensor) -> set[str | None]:
    """The layers that read a tensor; None for the model's caller."""
    return {
        recording.owners.get(op)
        for op in tensor.consumers()
        if op in recording.owners or op.type == "Identity"
    }


def _only_readers(recording: Recording, sites: Sequence[Site], feeder: Mapping[str, str]) -> Iterator[str]:
    by_path = {site.path: site for site in sites}
    for site in sites:
        for name in site.names:
            norm = by_path.get(feeder.get(name, ""))
            if not isinstance(norm, NormSite) or len(recording.uses[norm.path]) > 1:
                continue
            (made,) = recording.uses[norm.path]
            is_inside = all(f"{one}/".startswith(f"{site.path}/") for one in _readers(recording, made.result))
            # This projection must read the norm's result as it is, and no other of the site may depend on it.
            direct = (read for use in recording.uses[site.path] for read in site.reads(use) if read.is_direct)
            if is_inside and all(
                read.tensor is made.result
                if read.name == name
                else made.result.op not in ancestors([read.tensor])
                for read in direct
            ):
                yield name


def _sees_all(recording: Recording, original: Original, sites: Sequence[Site]) -> bool:
    """Whether every token affects every other anyway, and none is padding, so that they may share a scale."""
    if original.is_one_layer or original.signature.is_free:
        return not original.is_one_layer
    masks = {site.masks_tokens(use) for site in sites for use in recording.uses[site.path]} - {None}
    results = {origin(tensor) for tensor in recording.outputs.values()}
    inside = tuple(f"{site.path}/" for site in sites)
    has_unknown_attention = any(
        op.type == "Softmax" and op not in results and not f"{path}/".startswith(inside)
        for op, path in recording.owners.items()
    )
    return masks == {False} and not original.signature.pads and not has_unknown_attention


def wiring_of(
    recording: Recording, original: Original, sites: Sequence[Site], reads: Sequence[Read]
) -> Wiring:
    uses = [(site, use) for site in sites for use in recording.uses[site.path]]
    makers = {origin(keras.tree.flatten(use.result)[0]): site.path for site, use in uses}
    makers.pop(None, None)
    feeders = defaultdict(set)
    for read in reads:
        feeders[read.name].add(makers.get(origin(read.tensor)) if read.is_direct else None)
    feeder = {name: one for name, found in feeders.items() for one in found if one and len(found) == 1}

    in_raw_units = set() if original.is_one_layer else _raw_operations(recording, original)
    norms = [(site.path, use.first_input) for site, use in uses if isinstance(site, NormSite)]
    raw = {
        name for name, x in (*((one.name, one.tensor) for one in reads), *norms) if origin(x) in in_raw_units
    }

    signature, sees_all = original.signature, _sees_all(recording, original, sites)
    # An image has no past and future, unless the model answers for each of its positions.
    is_pooled = not signature.pads and all(len(spec.shape) <= 2 for spec in signature.outputs)
    apart = {
        one.name for one in reads if not (one.is_one_token or sees_all or (is_pooled and not one.is_ordered))
    }
    return Wiring(
        feeder,
        frozenset(raw),
        frozenset(_only_readers(recording, sites, feeder)),
        frozenset(feeders.keys() - apart),
        frozenset(feeders.keys() - {read.name for read in reads if not read.is_one_token}),
        signature.batch,
        original.is_one_layer,
    )
