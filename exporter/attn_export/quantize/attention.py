"""Rewrite an attention layer into an equal one that loses less when it is rounded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from attn_export.quantize.matrices import balancing
from attn_export.quantize.projection import Product
from attn_export.quantize.statistics import Moments
from attn_export.weights import Attention, Linear
from attn_runtime.arrays import Array

OUTPUT = "out"


@dataclass(frozen=True)
class Rewritten:
    products: dict[str, Product]  # "qkv" (or "q" and "kv", ...) and "out"
    zero_context: Array  # the context that now stands for all zeros, for rows that attend to nothing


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


def _balance_heads(left: Array, right: Array, heads: int) -> tuple[Array, Array]:
    """Each head's T and inv(T).T."""
    pairs = zip(_per_head(left, heads), _per_head(right, heads), strict=True)
    forward = np.stack([balancing(*pair) for pair in pairs])
    return forward, np.linalg.inv(forward).transpose(0, 2, 1)


def rewrite(
    weights: Attention, groups: tuple[str, ...], seen: Mapping[str, Moments], balance: bool
) -> Rewritten:
    """`groups` are the projections that share an input; `seen` has their moments, and the context's."""
    heads, parts = weights.heads, weights.parts
    moments = {
        letter: seen.get(group) or Moments.unknown(parts[letter].inputs)
        for group in groups
        for letter in group
    }
    kernels = {letter: linear.kernel for letter, linear in parts.items()}
    kernels["q"] = kernels["q"] * np.float32(weights.depth**-0.5)

    # Inputs are centred. K's bias goes, as softmax ignores it; V's moves to the output, as weights sum to 1.
    query_bias = weights.query.bias * weights.depth**-0.5 + moments["q"].mean @ kernels["q"]
    value_bias = weights.value.bias + moments["v"].mean @ kernels["v"]
    output_kernel = weights.output.kernel
    output_bias = weights.output.bias + value_bias @ output_kernel
    zero_context, context = -value_bias, np.eye(len(value_bias), dtype=np.float32)

    if balance:
        spread = {
            letter: kernel.T @ moments[letter].covariance @ kernel for letter, kernel in kernels.items()
        }
        forward, backward = _balance_heads(spread["q"] + np.outer(query_bias, query_bias), spread["k"], heads)
        kernels["q"], query_bias = _times_blocks(kernels["q"], forward), _times_blocks(query_bias, forward)
        kernels["k"] = _times_blocks(kernels["k"], backward)

        if OUTPUT in seen:
            offset = seen[OUTPUT].mean - value_bias
            context = seen[OUTPUT].covariance + np.outer(offset, offset)
        else:
            context = _block_diagonal(_per_head(spread["v"], heads))
        forward, backward = _balance_heads(context, output_kernel @ output_kernel.T, heads)
        kernels["v"], zero_context = (
            _times_blocks(kernels["v"], forward),
            _times_blocks(zero_context, forward),
        )
        output_kernel = _times_blocks(output_kernel.T, backward).T
        context = _times_blocks(_times_blocks(context, forward).T, forward)

    biases = {letter: np.zeros(linear.outputs, np.float32) for letter, linear in parts.items()} | {
        "q": query_bias
    }
    products = {
        group: Product(
            Linear(np.hstack([kernels[one] for one in group]), np.hstack([biases[one] for one in group])),
            moments[group[0]],
        )
        for group in groups
    }
    context_moments = Moments(np.zeros(len(context), np.float32), context)
    products[OUTPUT] = Product(Linear(output_kernel, output_bias), context_moments, is_balanced=True)
    return Rewritten(products, zero_context)
