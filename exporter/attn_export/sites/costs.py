"""What each layer costs, in multiply-adds and in bytes of float weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from attn_export.model.dataflow import computed_from
from attn_export.model.keras_private import own_variables
from attn_export.model.tf_private import inner_graphs
from attn_export.model.tracing import Recording
from attn_export.sites.site import Read, Site

PRODUCTS = {"BatchMatMulV2", "BatchMatMulV3", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Einsum", "MatMul"}
SCORES = "attention scores, kept in float for accuracy"
_ACTIVATIONS = "products of two activations, which have no weights to round"
_OUTSIDE_PRODUCTS = "weights that are added, multiplied one by one or looked up by hand"
_BY_HAND = "a matrix product outside a Dense layer"
_OPERATION_NAMES = {
    "Conv2D": "this kind of convolution",
    "Conv2DBackpropInput": "a transposed convolution",
    "Conv3D": "a 3-D convolution",
    "DepthwiseConv2dNative": "a depthwise convolution",
}


@dataclass(frozen=True)
class Cost:
    name: str  # a site's, or a layer's path
    multiply_adds: int
    bytes: int
    reason: str | None  # why no plan can round it; None for a site


def _multiply_adds(operation: Any) -> int:
    kind, bodies = operation.type, inner_graphs(operation)
    if bodies:
        # A loop's second input is its largest number of steps.
        steps = tf.get_static_value(operation.inputs[1]) if kind.endswith("While") else 1
        each = sum(_multiply_adds(inner) for graph in bodies for inner in graph.get_operations())
        return each * max(int(steps or 1), 1)
    if kind not in PRODUCTS and kind != "Conv2DBackpropInput":
        return 0
    *operands, result = (
        [size or 1 for size in one.shape or ()] for one in (*operation.inputs, *operation.outputs)
    )
    if kind == "Einsum":
        terms = operation.get_attr("equation").decode().partition("->")[0].split(",")
        sizes: dict[Any, int] = {}
        for term, shape in zip(terms, operands, strict=True):
            before, _, after = term.partition("...")
            labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
            sizes |= {
                label: max(size, sizes.get(label, 1)) for label, size in zip(labels, shape, strict=False)
            }
        return math.prod(sizes.values())
    if kind == "Conv2DBackpropInput":  # a transposed convolution
        return math.prod(operands[2]) * math.prod(operands[1][:-1])
    if "Conv" in kind:
        return math.prod(result) * math.prod(operands[1][: -2 if "Depthwise" in kind else -1])
    is_transposed = operation.get_attr("transpose_a" if kind == "MatMul" else "adj_x")
    return math.prod(result) * [1, 1, *operands[0]][-2 if is_transposed else -1]


def _costs_of_layer(
    path: str, recording: Recording, products: Sequence[Any], computed: set[Any], reason: str | None
) -> list[Cost]:
    """For a layer that is no site. Its products of two activations are apart from those that read weights."""
    layer = recording.layers[path]
    size = sum(4 * math.prod(one.shape) for one in own_variables(layer) if recording.readers_of(one))
    weightless = [op for op in products if op.type in PRODUCTS and all(x.op in computed for x in op.inputs)]
    weighted = [operation for operation in products if operation not in weightless]
    if reason is None and weighted:
        kind = _OPERATION_NAMES.get(weighted[0].type, "a loop" if inner_graphs(weighted[0]) else _BY_HAND)
        reason = f"{kind} has no int8 form here"
    has_softmax = weightless and path in recording.layers_using(["Softmax"])
    return [
        Cost(path, sum(map(_multiply_adds, weighted)), size, reason or _OUTSIDE_PRODUCTS),
        Cost(path, sum(map(_multiply_adds, weightless)), 0, SCORES if has_softmax else _ACTIVATIONS),
    ]


def costs_of(
    recording: Recording, site_of: Mapping[str, Site], reads: Sequence[Read], reasons: Mapping[str, str]
) -> tuple[Cost, ...]:
    """`site_of` maps each layer that is a site, or inside one, to that site."""
    work: Counter[str] = Counter()
    products, computed = defaultdict(list), computed_from(recording, recording.inputs.values())
    for operation, path in recording.owners.items():
        if path in site_of:
            work[site_of[path].path] += _multiply_adds(operation)
        elif _multiply_adds(operation):
            products[path].append(operation)
    planned: Counter[str] = Counter()
    for read in reads:
        planned[read.name] += read.multiply_adds

    costs = []
    for path, layer in recording.layers.items():
        site = site_of.get(path)
        if site is None:
            costs += _costs_of_layer(path, recording, products[path], computed, reasons.get(path))
        elif site.layer is layer and site.names:
            costs += [Cost(name, planned[name], 0, None) for name in site.names]
            rest = work[path] - sum(planned[name] for name in site.names)
            costs.append(Cost(path, max(rest, 0), 0, SCORES))
    return tuple(cost for cost in costs if cost.multiply_adds or cost.bytes or cost.reason is None)
