"""Change each head's basis, so that rounding costs least, at no cost at run time.

V may be multiplied by any invertible T if that head's rows of the output kernel take its inverse, and
likewise Q against K, unless a norm or rotary positions come between. Heads that share K and V share their T.
It applies to every attention layer that has a projection to round.
"""

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.matrices import balancing
from attn_export.quantize.plan import Heads, Plan, Projection
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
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


def _bases(left: Array, right: Array, groups: int) -> tuple[Array, Array]:
    """T and inv(T).T for each group of heads, from two sides' second moments, [heads or groups, d, d]."""
    means = (side.reshape(groups, -1, *side.shape[1:]).mean(1) for side in (left, right))
    forward = np.stack([balancing(*pair) for pair in zip(*means, strict=True)])
    return forward, np.linalg.inv(forward).transpose(0, 2, 1)


def _spread(part: Projection, with_mean: bool) -> Array:
    """The second moments of a projection's output."""
    mean = (part.moments.trusted_mean @ part.kernel + part.bias) * with_mean
    return part.kernel.T @ part.moments.covariance @ part.kernel + np.outer(mean, mean)


def _balanced(plan: Plan, path: str, heads: Heads) -> Plan:
    parts = {letter: plan.projections[name].columns(columns) for letter, name, columns in heads.places()}
    output, count, groups = plan.projections[heads.output], heads.count, heads.key_count
    if output.moments.is_measured:
        context = output.moments.second
    else:
        context = _block_diagonal(heads.by_query_head(_per_head(_spread(parts["v"], True), groups)))
    reads = _per_head(output.kernel @ output.kernel.T, count)
    for_value, for_output = _bases(_per_head(context, count), reads, groups)
    bases = {"v": for_value}
    if heads.is_bilinear:
        # Softmax ignores what all keys share, so K's mean does not count.
        queries, keys = _spread(parts["q"], True), _spread(parts["k"], False)
        for_query, bases["k"] = _bases(_per_head(queries, count), _per_head(keys, groups), groups)
        bases["q"] = heads.by_query_head(for_query)
    linears = {letter: Linear(part.kernel, part.bias) for letter, part in parts.items()}
    for letter, basis in bases.items():
        part = parts[letter]
        linears[letter] = Linear(_times_blocks(part.kernel, basis), _times_blocks(part.bias, basis))

    changed = {}
    for letters, name in heads.inputs.items():
        joined = Linear.joined([linears[letter] for letter in letters])
        changed[name] = replace(plan.projections[name].with_kernel(joined.kernel), bias=joined.bias)
    for_value, for_output = heads.by_query_head(for_value), heads.by_query_head(for_output)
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
