"""Files of weights. PyTorch's layouts are pinned to outputs recorded from PyTorch."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime import AttnError
from tests.checkpoints import recorded, seeded
from tests.reference import attention, normal, random_weights, snr

X = seeded("x", (2, 6, 16)) * 12
PACKED = {
    "in_proj_weight": (48, 16),
    "in_proj_bias": (48,),
    "out_proj.weight": (16, 16),
    "out_proj.bias": (16,),
}


def packed(prefix=""):
    return {prefix + name: seeded(name, shape) for name, shape in PACKED.items()}


def outputs(path, tensors, x=X, **options):
    save_file(tensors, path / "w.safetensors")
    return open_source(path / "w.safetensors", Options(**{"heads": 4} | options), None).expected({"x": x})


@pytest.mark.parametrize(("dtype", "least"), [(np.float32, 100), (np.float16, 55), (ml_dtypes.bfloat16, 38)])
@pytest.mark.parametrize("bias", [True, False])
def test_packed_projections(tmp_path, dtype, least, bias):
    actual = outputs(
        tmp_path, {name: one.astype(dtype) for name, one in packed().items() if bias or "weight" in name}
    )
    expected = recorded("pytorch.npz", f"packed-{bias}")
    assert min(snr(expected[name], actual[name]) for name in ("output", "attention_weights")) > least


@pytest.mark.parametrize(
    "parts",
    [
        "q_proj k_proj v_proj o_proj",
        "q_proj k_proj v_proj out_proj",
        "q k v o",
        "wq wk wv dense",
        "wq wk wv wo",
        "q_lin k_lin v_lin out_lin",
        "query key value out",
        "self.query self.key self.value output.dense",
        "attention.query attention.key attention.value output.dense",
    ],
)
def test_separate_projections(tmp_path, parts):
    leaves = {"weight": (16, 16), "bias": (16,)}
    tensors = {
        f"model.attn.{part}.{leaf}": seeded(f"{index}.{leaf}", shape)
        for index, part in enumerate(parts.split())
        for leaf, shape in leaves.items()
    }
    assert snr(recorded("pytorch.npz", "separate")["output"], outputs(tmp_path, tensors)["output"]) > 100


def test_keras_names_in_safetensors(tmp_path):
    weights, x = random_weights(16, features=9), normal(2, 6, 9)
    assert snr(attention(weights, 4, x)["output"], outputs(tmp_path, weights, x)["output"]) > 100


def test_choosing_among_layers(tmp_path):
    tensors = packed("layers.10.attn.") | {name: 2 * one for name, one in packed("layers.2.attn.").items()}
    for layer in (1, "layers.10.attn", "10.attn", -1):
        assert (
            snr(
                recorded("pytorch.npz", "packed-True")["output"],
                outputs(tmp_path, tensors, layer=layer)["output"],
            )
            > 100
        )
    for layer in (None, "attn", 2):
        with pytest.raises(AttnError, match=r"0  layers.2.attn\n  1  layers.10.attn"):
            outputs(tmp_path, tensors, layer=layer)


GOOD = random_weights(16)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (GOOD, {"heads": None}, "Give --heads"),
        (GOOD, {"heads": 3}, "3 heads do not divide the width 16"),
        (GOOD, {"d_model": 32}, "--d-model is 32, but the source has 16"),
        ({name: one for name, one in GOOD.items() if name != "wv/bias"}, {}, "no tensor 'wv/bias'"),
        (GOOD | {"wk/kernel": GOOD["wk/kernel"][:, :8]}, {}, r"wk/kernel.*\[16, 8\]; expected \[16, 16\]"),
        (GOOD | {"dense/bias": GOOD["dense/bias"] * np.nan}, {}, "dense/bias.*NaN"),
        (GOOD | {"wq/kernel": GOOD["wq/kernel"].astype(np.int8)}, {}, "wq/kernel.*int8"),
        (GOOD | {"wq/kernel": np.array([{}])}, {}, "pickled"),
        (packed() | {"bias_k": np.zeros((1, 1, 16))}, {}, "also has bias_k"),
        ({"something": np.zeros(3)}, {}, "no attention weights in a known layout; it has something"),
    ],
)
def test_bad_tensors(tmp_path, tensors, options, message):
    np.savez(tmp_path / "w.npz", **tensors)
    with pytest.raises(AttnError, match=message):
        open_source(tmp_path / "w.npz", Options(**{"heads": 4} | options), None)


@pytest.mark.parametrize(
    "name", ["w.npz", "w.safetensors", "w.weights.h5", "w.h5", "w.keras", "w.pt", "w.txt"]
)
def test_a_pickle_is_never_opened(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(AttnError, match=name):
        open_source(tmp_path / name, Options(heads=4), None)
    assert not (tmp_path / "ran").exists()
