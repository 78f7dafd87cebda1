import numpy as np
import pytest

from attn_runtime import AttnError
from tests.reference import attention, normal, random_weights, snr

LEAST = {"float32": 100, "fp16": 55, "int8": 30, "int4": 11, "integer-only": 20}
WEIGHTS = random_weights(gain=1)


def padded_data(samples, seed):
    lengths = np.random.default_rng(seed).integers(8, 33, (samples, 1))
    return {"x": normal(samples, 32, 64, seed=seed), "mask": (np.arange(32) < lengths).astype(np.int32)}


@pytest.mark.parametrize("precision", LEAST)
def test_both_masks_in_every_precision(deploy, format, precision):
    options = {"padding_mask": True, "causal": True, "calibration": padded_data(24, 5), "batch": 1}
    model = deploy(WEIGHTS, format=format, precision=precision, **options)
    x, mask = normal(1, 32, 64), (np.arange(32) < 20)[None]
    output = model.run({"x": x, "mask": mask})["output"]
    assert snr(attention(WEIGHTS, 4, x, mask, causal=True)["output"], output) > LEAST[precision]
    changed = np.concatenate([x[:, :12], -x[:, 12:]], 1)
    np.testing.assert_array_equal(model.run({"x": changed, "mask": mask})["output"][:, :12], output[:, :12])


@pytest.mark.parametrize(
    ("precision", "maps"), [("float32", True), ("int8", True), ("int8", False), ("integer-only", False)]
)
def test_real_tokens_never_depend_on_padding(deploy, format, precision, maps):
    options = {"padding_mask": True, "attention_weights": maps, "calibration": padded_data(24, 5)}
    model = deploy(WEIGHTS, format=format, precision=precision, **options)
    x, mask = normal(3, 32, 64), np.array([np.arange(32) < 20, np.arange(32) % 3 > 0, np.zeros(32, bool)])
    quiet = model.run({"x": x, "mask": mask})
    loud = model.run({"x": np.where(mask[..., None], x, 1e6), "mask": mask})
    np.testing.assert_array_equal(loud["output"], quiet["output"])
    assert snr(attention(WEIGHTS, 4, x, mask)["output"], quiet["output"]) > LEAST[precision]
    assert not quiet["output"][~mask].any()
    if maps:
        assert not quiet["attention_weights"][0, ..., 20:].any()
        # The row that is all padding.
        np.testing.assert_allclose(quiet["attention_weights"][2], 1 / 32, atol=1e-6)


def test_the_runtime_pads_trims_and_batches(deploy, format):
    model = deploy(WEIGHTS, format=format, padding_mask=True, seq_len=[4, 10])
    for rows, length in ((1, 7), (5, 3), (2, 10)):
        x = normal(rows, length, 64)
        actual = model.run({"x": x})
        for name, expected in attention(WEIGHTS, 4, x).items():
            assert snr(expected, actual[name]) > 100
    with pytest.raises(AttnError, match=r"length 11.*at most 10"):
        model.run(normal(1, 11, 64))


@pytest.mark.slow
def test_long_causal_inputs_are_computed_in_pieces(deploy, format):
    model = deploy(WEIGHTS, format=format, causal=True, batch=1, seq_len=700, attention_weights=False)
    x = normal(1, 650, 64)
    assert snr(attention(WEIGHTS, 4, x, causal=True)["output"], model.run(x)["output"]) > 100


@pytest.mark.slow
def test_padding_is_left_out_of_calibration(export, format):
    data = padded_data(24, 5)
    noisy = data | {"x": np.where(data["mask"][..., None], data["x"], 1e4)}
    first, second = (
        export(WEIGHTS, format=format, precision="int8", padding_mask=True, calibration=one)
        for one in (data, noisy)
    )
    assert (first.bundle / f"model.{format}").read_bytes() == (second.bundle / f"model.{format}").read_bytes()
    assert first.parity == second.parity
