"""Change each head's basis, so that rounding costs least, at no cost at run time.

V may be multiplied by any invertible T if that head's rows of the output kernel take its inverse, and
likewise Q against K. It applies to every attention layer that has a projection to round.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.matrices import balancing
from attn_export.quantize.plan import Heads, Plan, Projection
from attn_export.quantize.statistics import Moments
from attn_runtime.arrays import Array


def _per_head(matrix: Array, heads: int) -> Array:
    """[heads * d, heads * d] -> its diagonal blocks, [heads, d, d]."""
    depth = len(matrix) // heads
    return np.einsum("hihj->hij", matrix.reshape(heads, depth, heads, depth))


def _block_diagonal(blocks: Array) -> Array:
    heads, depth, _ = blocks.shape
    return np.einsum("hg,hij->higj", np.eye(heads), blocks).reshape(heads * depth, heads * depth)


def _times_blocks(matrix: Array, blocks: Array) -> Array:
    """matrix @ _block_diagonal(blocks), without the zeros."""
    split = matrix.reshape(-1, *blocks.shape[:2]).transpose(1, 0, 2)
    return (split @ blocks).transpose(1, 0, 2).reshape(matrix.shape).astype(np.float32)


def _bases(left: Array, right: Array, heads: int) -> tuple[Array, Array]:
    """Each head's T and inv(T).T."""
    pairs = zip(_per_head(left, heads), _per_head(right, heads), strict=True)
    forward = np.stack([balancing(*pair) for pair in pairs])
    return forward, np.linalg.inv(forward).transpose(0, 2, 1)


def _spread(part: Projection, with_mean: bool) -> Array:
    """The second moments of a projection's output."""
    mean = (part.moments.trusted_mean @ part.kernel + part.bias) * with_mean
    return part.kernel.T @ part.moments.covariance @ part.kernel + np.outer(mean, mean)


def _balanced(plan: Plan, path: str, heads: Heads) -> Plan:
    parts = {letter: plan.projections[name].columns(columns) for letter, name, columns in heads.places()}
    output, count = plan.projections[heads.output], heads.count
    if output.moments.is_measured:
        context = output.moments.second
    else:
        context = _block_diagonal(_per_head(_spread(parts["v"], True), count))
    # Softmax ignores what all keys share, so K's mean does not count.
    for_query, for_key = _bases(_spread(parts["q"], True), _spread(parts["k"], False), count)
    for_value, for_output = _bases(context, output.kernel @ output.kernel.T, count)
    bases = {"q": for_query, "k": for_key, "v": for_value}

    changed = {}
    for letters, name in heads.inputs.items():
        kernel = np.hstack([_times_blocks(parts[letter].kernel, bases[letter]) for letter in letters])
        bias = np.hstack([_times_blocks(parts[letter].bias, bases[letter]) for letter in letters])
        changed[name] = replace(plan.projections[name].with_kernel(kernel), bias=bias)
    context = _times_blocks(_times_blocks(context, for_value).T, for_value)
    sample = output.moments.sample
    if sample:
        sample = replace(sample, deviations=_times_blocks(output.moments.mean + sample.deviations, for_value))
    changed[heads.output] = replace(
        output.with_kernel(_times_blocks(output.kernel.T, for_output).T),
        moments=Moments(np.zeros(len(context), np.float32), context, sample=sample),
        is_balanced=True,
    )
    zero_context = _times_blocks(heads.zero_context, for_value)
    return plan.updated(changed, {path: replace(heads, zero_context=zero_context)})


def balance_heads(plan: Plan, recipe: Recipe) -> Plan:
    for path, heads in plan.attention.items():
        if not all(name in plan.floats for name in heads.names):
            plan = _balanced(plan, path, heads)
    return plan
