"""Round a graph's products one after another, each fitted to the rounded inputs that it really gets."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import tensorflow as tf

from attn_export.integer.evaluation import compute, evaluate, rows_of
from attn_export.integer.graph import PRODUCTS, IntegerGraph, Node
from attn_export.integer.sensitivity import MAX_HESSIAN, Profile
from attn_export.model.original import Tensor
from attn_export.quantize.matrices import damped
from attn_export.quantize.rounding import (
    Feedback,
    column_scales,
    round_nearest,
    round_with_feedback,
)
from attn_export.quantize.statistics import MIN_TOKENS, RunningMoments
from attn_runtime.arrays import Array, Arrays

RSQRT_SEGMENTS = 256  # LiteRT and the Ethos-U interpolate a 16-bit rsqrt between this many positive points
MAX_ROWS = 16_384  # tokens to fit one product on
RIDGE = 20
MAX_BIAS = 2.0**29  # in steps of the input's scale times the kernel's


def simulate(node: Node, *inputs: Tensor) -> Tensor:
    """A node of a finished graph, as its integer kernel computes it."""
    if node.kind == "rsqrt" and node.grid.bits == 16:
        knots = np.linspace(0, node.inputs[0].grid.span[1], RSQRT_SEGMENTS + 1)
        value = np.interp(inputs[0], knots, np.minimum(np.maximum(knots, 1e-30) ** -0.5, node.grid.span[1]))
    else:
        value = compute(replace(node, option=None) if node.kind == "sigmoid" else node, *inputs)
    return tf.constant(node.grid.rounded(np.asarray(value)), tf.float32)


def weight_error(node: Node, profile: Profile, shares_scale: bool) -> float:
    """What rounding a product's weights costs. Error feedback takes about half of it away."""
    if node.kind not in ("linear", "conv") or np.ptp(node.values) == 0:
        return 0.0
    scales = column_scales(node.values, 8).astype(np.float64)
    return float(np.sum(profile.column_gains * (scales.max() if shares_scale else scales) ** 2)) / 12 / 2


def _scales(node: Node, kernel: Array, shares_scale: bool) -> Array:
    scales = column_scales(kernel, 8)
    # A column of next to nothing would have steps in which its bias does not fit.
    scales = np.maximum(scales, np.abs(node.bias) / node.inputs[0].grid.scale / MAX_BIAS)
    scales = np.maximum(scales, scales.max() * 2.0**-12).astype(np.float32)
    return scales.max(keepdims=True) if shares_scale else scales


def _rounded(node: Node, profile: Profile, exact: Tensor, given: Tensor) -> Node:
    kernel, shares_scale = node.values, profile.shares_scale
    if node.kind == "depthwise" or len(kernel) > MAX_HESSIAN or np.ptp(kernel) == 0:
        scales = _scales(node, kernel, shares_scale)
        return replace(node, values=round_nearest(kernel, scales, 8) * scales, scales=scales)
    samples = max(MAX_ROWS * node.shape[-1] // node.size, 1)
    exact, given = (rows_of(node, one[:samples]).reshape(-1, len(kernel)) for one in (exact, given))
    running = RunningMoments(len(kernel))
    running.add(given)
    moments, mean = running.moments(), given.mean(0, np.float64)
    if moments.is_measured and len(given) >= MIN_TOKENS:
        # A ridge regression, towards the model's own weights. Fewer tokens may move them less.
        missing = (given - mean.astype(np.float32)).T @ (exact - given) / len(given)
        ridged = damped(moments.covariance.astype(np.float64), RIDGE * len(kernel) / len(given))
        kernel = kernel + np.linalg.solve(ridged, missing @ kernel)
    hessian = moments.second / np.trace(moments.second)
    if np.any(profile.hessian):
        hessian = 0.3 * hessian + profile.hessian / np.trace(profile.hessian)
    scales = _scales(node, kernel, shares_scale)
    rounded = round_with_feedback(kernel, scales, Feedback.of(hessian), 8) * scales.astype(np.float64)
    bias = node.bias + exact.mean(0, np.float64) @ node.values - mean @ rounded
    return replace(node, values=rounded, bias=bias, scales=scales)


def with_rounded_weights(graph: IntegerGraph, profiles: Mapping[Node, Profile], feed: Arrays) -> IntegerGraph:
    rounded: dict[Node, Node] = {}

    def step(node: Node, *pairs: Tensor) -> tuple[Tensor, Tensor]:
        exact, given = zip(*pairs, strict=True) if node.inputs else (pairs, pairs)
        if node.kind in PRODUCTS:
            rounded[node] = _rounded(node, profiles[node], exact[0], given[0])
        return compute(node, *exact), simulate(rounded.get(node, node), *given)

    for _ in evaluate(graph, feed, step):
        pass
    return graph.rewritten(lambda old, new: rounded[old].reading(*new.inputs) if old in rounded else new)
