"""Attention in float64 NumPy, written apart from the product, and inputs to try it on."""

import numpy as np

PARTS = ("wq", "wk", "wv", "dense")


def random_weights(width=64, features=None, seed=0, gain=1.5):
    """Weights that give peaked attention and have biases, as trained ones do."""
    random, weights = np.random.default_rng(seed), {}
    for part in PARTS:
        inputs = width if part == "dense" else features or width
        weights[f"{part}/kernel"] = random.normal(0, gain / inputs**0.5, (inputs, width)).astype(np.float32)
        weights[f"{part}/bias"] = random.normal(0, 0.1, width).astype(np.float32)
    return weights


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def structured(samples, length=16, width=64, seed=1):
    """Inputs with a mean, uneven channels and correlation, as real activations have."""
    fixed = np.random.default_rng(99)
    mixing = fixed.normal(size=(width, width)) * np.geomspace(1, 0.1, width)[:, None] / 4
    return (
        normal(samples, length, width, seed=seed) @ mixing * fixed.lognormal(0, 0.4, width)
        + fixed.normal(0, 0.7, width)
    ).astype(np.float32)


def attention(weights, heads, x, mask=None, causal=False, project=None):
    x = np.asarray(x, np.float64)
    batch, length, _ = x.shape
    keep = np.ones((batch, length), bool) if mask is None else np.asarray(mask, bool)

    def dense(part, values):
        return (project or np.matmul)(values, weights[f"{part}/kernel"]) + weights[f"{part}/bias"]

    q, k, v = (dense(part, x * keep[..., None]).reshape(batch, length, heads, -1) for part in PARTS[:3])
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True) / np.sqrt(q.shape[-1])
    visible = keep[:, None, None, :] & (np.tri(length, dtype=bool) | (not causal))
    scores = np.where(visible, scores, -1e30)
    maps = np.exp(scores - scores.max(-1, keepdims=True))
    maps /= maps.sum(-1, keepdims=True)
    context = np.einsum("bhqk,bkhd->bqhd", maps, v, optimize=True).reshape(batch, length, -1)
    return {"output": dense("dense", context) * keep[..., None], "attention_weights": maps}


def stock_dynamic_int8(values, kernel, axis=-1):
    """A scale for each column, and a range for each token (TFLite) or for all (onnxruntime)."""
    scales = np.abs(kernel).max(0) / 127
    step = (values.max(axis, keepdims=True, initial=0) - values.min(axis, keepdims=True, initial=0)) / 255
    return (np.rint(values / step) * step) @ (np.rint(kernel / scales) * scales)


def snr(expected, actual):
    expected = np.asarray(expected, np.float64)
    assert expected.shape == np.shape(actual)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(actual - expected).sum(), 1e-300))
