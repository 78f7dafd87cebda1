import json
import random

import numpy as np
import onnx
import pytest
from onnx import helper

import attn_export
from attn_export.formats.reader import read_model, traps_in
from attn_runtime import AttnError
from tests import stock_files
from tests.conftest import assert_refused, cli


def inspected(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    return attn_export.inspect(tmp_path / "file")


def test_our_files_have_no_traps(shared_bundle, format):
    found = json.loads(cli("inspect", shared_bundle, "--json").stdout)
    assert found["inputs"] == {"x": "float32 [2, 10, 64]"}
    assert found["traps"] == []
    assert found["systems"]["Bookworm 32-bit"] == (["tflite-runtime"] if format == "tflite" else [])
    assert found["memory_bytes"] > found["bytes"]
    assert format == "onnx" or found["xnnpack"]["left"] == {}
    assert "Trixie 64-bit" in cli("inspect", shared_bundle).stdout


@pytest.mark.parametrize(
    ("make", "effect", "phrase", "trixie"),
    [
        (stock_files.dynamic, "does not load", "version 12, and the limit is 10", ["ai-edge-litert"]),
        (stock_files.dynamic_with_a_lowered_version, "wrong output", "returns noise", ["ai-edge-litert"]),
        (stock_files.static_without_a_bias, "crashes", "segfaults on ARM", ["ai-edge-litert"]),
        (stock_files.lookup_with_a_scale_per_row, "wrong output", "scale per row", ["ai-edge-litert"]),
        (stock_files.flex, "does not load", "FlexErf is a Flex operator", []),
    ],
)
def test_tflite_traps(tmp_path, make, effect, phrase, trixie):
    found = inspected(tmp_path, make())
    assert found.traps[0].effect == effect
    assert phrase in found.traps[0].cause
    assert (found.systems["Bookworm 32-bit"], found.systems["Trixie 64-bit"]) == ([], trixie)


def onnx_file(kind, *inputs, opset=17, **attributes):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 4]) for name in "xy")
    loud = onnx.numpy_helper.from_array(np.full((4, 4), 127, np.int8), "w")
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *inputs], ["y"], **attributes)], "g", [x], [y], [loud]
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=8, opset_imports=imports).SerializeToString()


@pytest.mark.parametrize(
    ("content", "phrases", "runs"),
    [
        (onnx_file("Erfc"), ["exact GELU"], False),
        (onnx_file("Relu", opset=29), ["opset 29 is too new"], False),
        (onnx_file("Relu", opset=21), ["needs a recent release"], True),
        (onnx_file("DynamicQuantizeMatMul", "w", domain="com.microsoft"), ["whole batch", "saturate"], True),
        (onnx_file("MultiHeadAttention", "x", "x", "", "x", domain="com.microsoft"), ["-10000"], True),
    ],
    ids=range(5),
)
def test_onnx_traps(tmp_path, content, phrases, runs):
    found = inspected(tmp_path, content)
    assert all(phrase in trap.cause for phrase, trap in zip(phrases, found.traps, strict=True))
    assert bool(found.systems["Bookworm 64-bit"]) == runs


def test_damaged_bare_files_give_an_error_or_a_reading(shared_bundle, format, tmp_path):
    content, chance, refused = (shared_bundle / f"model.{format}").read_bytes(), random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(len(content))
        try:
            traps_in(
                read_model(content[:at] + chance.choice([b"", chance.randbytes(4) + content[at + 4 :]]), "it")
            )
        except AttnError:
            refused += 1
    assert refused > 30
    (tmp_path / "empty.tflite").touch()
    assert_refused(cli("inspect", tmp_path / "empty.tflite"), "not a whole TFLite or ONNX model")
