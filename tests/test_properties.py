"""Seeded properties over shapes, head counts and masks."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attn_export
import attn_runtime
from attn_export.quantize.matrices import rotation
from attn_export.quantize.plan import Stored
from attn_export.quantize.rounding import round_kernel
from attn_export.quantize.statistics import RunningMoments
from tests.conftest import FORMATS, check_on_oldest_runtime
from tests.reference import attention, normal, random_weights, snr

sizes = st.integers


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from(FORMATS),
    st.sampled_from(["float32", "int8"]),
    sizes(1, 7),
    sizes(2, 13),
    sizes(5, 50),
    sizes(1, 6),
    sizes(1, 20),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_any_shape_matches_the_reference(
    format, precision, heads, depth, features, batch, length, masked, causal, maps
):
    weights, x = random_weights(heads * depth, features, gain=1), normal(8, length, features)
    mask = (normal(8, length, seed=2) > -0.5) | (np.arange(length) == 0) if masked else None
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/w.npz", **weights)
        shape = {
            "heads": heads,
            "batch": batch,
            "seq_len": length,
            "padding_mask": masked,
            "causal": causal,
            "attention_weights": maps,
        }
        result = attn_export.export(
            f"{folder}/w.npz", format=format, precision=precision, out=Path(folder) / "out", **shape
        )
        check_on_oldest_runtime(result)
        actual = attn_runtime.load(result.bundle).run({"x": x, "mask": mask} if masked else x)
    assert snr(attention(weights, heads, x, mask, causal)["output"], actual["output"]) > (
        100 if precision == "float32" else 28
    )


@given(sizes(1, 96))
def test_rotations_are_orthogonal(size):
    np.testing.assert_allclose(rotation(size) @ rotation(size).T, np.eye(size), atol=1e-12)


@given(sizes(1, 150), sizes(1, 20), sizes(0, 99))
def test_limited_pairs_stay_within_their_limit(inputs, outputs, seed):
    kernel, mixing = normal(inputs, outputs, seed=seed), normal(inputs, inputs, seed=seed + 1)
    stored = round_kernel(Stored("site", kernel), mixing @ mixing.T, 8, limit_pairs=True)
    pairs = stored.values[: inputs // 2 * 2].astype(int).reshape(-1, 2, outputs).sum(1)
    assert np.abs(pairs).max(initial=0) <= 128
    assert snr(mixing.T @ kernel, mixing.T @ stored.dequantized()) > 32


@given(st.lists(sizes(1, 30), min_size=2, max_size=6))
def test_streamed_statistics_equal_those_of_the_whole(counts):
    tokens, running = normal(sum(counts), 5) + 100, RunningMoments(5)
    for part in np.split(tokens, np.cumsum(counts)[:-1]):
        running.add(part)
    np.testing.assert_allclose(running.mean, tokens.mean(0), rtol=1e-5)
    np.testing.assert_allclose(running.scatter / len(tokens), np.cov(tokens.T, bias=True), atol=1e-3)
