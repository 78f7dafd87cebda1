"""Trace the original once, to learn which layers are sites, how they are wired, and what they cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.decompositions.registry import decomposed
from attn_export.model.keras_private import own_variables
from attn_export.model.original import Forward, Original, Tensors, array_of
from attn_export.model.patches import replaced, walk
from attn_export.model.tracing import Recording, record
from attn_export.options import MAX_SCORE_BYTES
from attn_export.quantize.plan import Plan, Wiring
from attn_export.sites.attention import AttentionSite
from attn_export.sites.convolution import ConvolutionSite
from attn_export.sites.costs import SCORES, Cost, costs_of
from attn_export.sites.dense import DenseSite
from attn_export.sites.dialect import Dialect
from attn_export.sites.embedding import TableSite
from attn_export.sites.norm import NormSite
from attn_export.sites.recurrent import RecurrentSite
from attn_export.sites.site import Site
from attn_export.sites.wiring import wiring_of
from attn_runtime.device import system
from attn_runtime.errors import AttnError

KINDS: tuple[type[Site], ...] = (
    AttentionSite,
    DenseSite,
    ConvolutionSite,
    TableSite,
    RecurrentSite,
    NormSite,
)
BATCH_BYTES, MAX_ROWS = 16 << 20, 32  # for the largest tensor, while calibrating
LIVE_TENSORS = 6  # tensors of that size that exist at once


@dataclass(frozen=True)
class Survey:
    original: Original  # now with a number of rows that fits in memory
    sites: tuple[Site, ...]
    wiring: Wiring
    costs: tuple[Cost, ...]  # in the longest graph

    @property
    def usual_costs(self) -> list[Cost]:
        """A language model's scores would dominate its full context, which few texts reach."""
        longest = self.original.longest_sample
        share = longest / self.original.signature.lengths[-1] if longest else 1
        return [
            replace(one, multiply_adds=round(one.multiply_adds * share)) if one.reason == SCORES else one
            for one in self.costs
        ]

    def site_calls(self, plan: Plan, dialect: Dialect) -> list[tuple[Any, Callable[..., Any]]]:
        return [(site.layer, partial(site.run, plan, dialect)) for site in self.sites]

    def lowered(self, plan: Plan, dialect: Dialect) -> Forward:
        """The original's forward pass, with the sites following the plan."""

        def forward(inputs: Tensors) -> Tensors:
            with decomposed(self.original.root, dialect.native), replaced(self.site_calls(plan, dialect)):
                return self.original.forward(inputs)

        return forward


def take_survey(original: Original) -> Survey:
    _refuse_unusable(walk(original.root))
    recording = record(original.root, original.forward, original.signature)
    original = replace(original, rows_at_once=_rows_at_once(original, recording.graph))

    paths = {id(layer): path for path, layer in recording.layers.items()}
    site_of: dict[str, Site] = {}
    reasons: dict[str, str] = {}
    for path, layer in recording.layers.items():
        claimed = None if path in site_of else _claim(path, layer, recording)
        if isinstance(claimed, Site):
            site_of |= {paths[id(inner)]: claimed for inner in walk(layer).values()}
        elif claimed:
            reasons[path] = claimed
    sites = tuple(site for path, site in site_of.items() if path == site.path)
    reads = [read for site in sites for use in recording.uses[site.path] for read in site.reads(use)]
    wiring = wiring_of(recording, original, sites, reads)
    return Survey(original, sites, wiring, costs_of(recording, site_of, reads, reasons))


def _claim(path: str, layer: Any, recording: Recording) -> Site | str | None:
    inputs = [use.first_input for use in recording.uses.get(path, ())]
    if not inputs or not all(map(tf.is_tensor, inputs)):
        return None
    if not all(tensor.shape.is_fully_defined() for tensor in inputs):
        return "the shape of its input depends on values"
    return next(filter(None, (kind.claim(path, layer, recording) for kind in KINDS)), None)


def _rows_at_once(original: Original, graph: Any) -> int:
    batch = original.signature.batch
    if original.longest_sample:  # the traced tensors never exist
        return 1
    shapes = [output.shape for operation in graph.get_operations() for output in operation.outputs]
    batched = [shape for shape in shapes if shape.is_fully_defined() and shape[:1] == [batch]]
    largest = 4 * max(shape.num_elements() for shape in batched)
    available = system.available_memory()
    if largest > MAX_SCORE_BYTES or LIVE_TENSORS * largest > available:
        raise AttnError(
            f"one tensor of the model takes {largest >> 20} MiB of memory. "
            f"The limit is {MAX_SCORE_BYTES >> 20} MiB, "
            f"or 1/{LIVE_TENSORS} of the {available >> 20} MiB that are free. "
            "Use a smaller --seq-len or --batch."
        )
    return int(np.clip(BATCH_BYTES * batch // largest, 1, MAX_ROWS)) if original.any_batch else batch


def _refuse_unusable(layers: dict[str, Any]) -> None:
    for path, layer in reversed(layers.items()):  # innermost first, to name the layer at fault
        is_other = layer.variable_dtype in ("bfloat16", "float16", "float64") or getattr(
            layer, "quantization_mode", None
        )
        if is_other and layer.weights:
            raise AttnError(
                f"layer {path!r} has the dtype policy {layer.dtype_policy.name}; expected float32 or mixed "
                "precision. Build the model in float32, and load its unquantized weights into it."
            )
        for variable in own_variables(layer):
            if variable.dtype == "float32" and not np.isfinite(array_of(variable)).all():
                raise AttnError(
                    f"{path}/{variable.name} holds NaN or infinity. Use a checkpoint from before that."
                )
