"""How many of the test zoo's models get through, for us and for the stock converters.

A model counts if its file uses builtin operators only, runs, and is within 25 dB of `predict` on each of 32
fresh samples. We ask for int8. The stock tools get their easiest case: float32 and static shapes.
tf2onnx also gets a rule for exact GELU, which would otherwise stop most models for that one reason.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx
from ai_edge_litert.interpreter import Interpreter

import attn_export
import attn_runtime
from attn_runtime.arrays import Array
from attn_runtime.errors import first_line
from benchmarks.tables import Row

LEAST_DB, SAMPLES, PASSED = 25, 32, "yes"
_models, _parts = import_module("tests.zoo"), import_module("tests.zoo.parts")


def _ours(format: str, entry: Any, x: Any) -> list[Array]:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "calibration": entry.samples(SAMPLES, seed=0),
            "out": Path(folder, "bundle"),
            **entry.options,
        }
        bundle = attn_export.export(entry.model, format=format, precision="int8", **options).bundle
        return list(_parts.outputs_of(attn_runtime.load(bundle), x))


def _tflite(function: Any) -> Callable[..., Any]:
    concrete, holder = function.get_concrete_function(), tf.Module()
    holder.function, holder.captured = concrete, list(concrete.variables)
    content = tf.lite.TFLiteConverter.from_concrete_functions([concrete], holder).convert()
    runner: Callable[..., Any] = Interpreter(model_content=content).get_signature_runner()
    return runner


def _erfc_as_erf(graph: Any, node: Any, name: str, arguments: list[Any]) -> None:
    one = graph.make_const(f"{name}/one", np.array(1, np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _onnx(function: Any) -> Callable[..., Any]:
    handlers: dict[str, Any] = {"Erfc": (_erfc_as_erf, [])}
    model, _ = tf2onnx.convert.from_function(
        function, function.input_signature, opset=17, custom_op_handlers=handlers
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return lambda **feed: dict(zip(names, session.run(names, feed), strict=True))


def _stock(convert: Callable[[Any], Callable[..., Any]], entry: Any, x: Any) -> list[Array]:
    x = np.array(x, object)[:, None] if isinstance(x, list) else x
    arrays = {f"x{index}": array for index, array in enumerate(keras.tree.flatten(x))}

    def forward(*tensors: Any) -> dict[str, Any]:
        outputs = entry.model(keras.tree.pack_sequence_as(x, tensors), training=False)
        return {f"y{index}": one for index, one in enumerate(keras.tree.flatten(outputs))}

    specs = [tf.TensorSpec((1, *one.shape[1:]), one.dtype, name) for name, one in arrays.items()]
    run = convert(tf.function(forward, input_signature=specs))
    rows = [run(**{name: one[row : row + 1] for name, one in arrays.items()}) for row in range(SAMPLES)]
    return [np.concatenate([row[name] for row in rows]) for name in sorted(rows[0])]


_TOOLS = {
    "ours, TFLite": partial(_ours, "tflite"),
    "stock TFLite": partial(_stock, _tflite),
    "ours, ONNX": partial(_ours, "onnx"),
    "stock ONNX": partial(_stock, _onnx),
}


def _outcome(tool: Callable[[Any, Any], list[Array]], entry: Any) -> str:
    x = entry.samples(SAMPLES, seed=1)
    try:
        worst = _parts.worst_sample(entry.predict(x), tool(entry, x))
    except Exception as error:  # each tool has errors of its own
        return f"no: {first_line(error).rpartition('error: ')[2][:70]}"
    return PASSED if worst > LEAST_DB else f"no: {worst:.0f} dB"


def zoo() -> list[Row]:
    rows: list[Row] = []
    for name in _models.MODELS:
        entry = _models.build(name)
        rows.append({"model": name} | {title: _outcome(tool, entry) for title, tool in _TOOLS.items()})
    counts = {title: sum(row[title] == PASSED for row in rows) for title in _TOOLS}
    return [*rows, {"model": f"of {len(rows)}"} | counts]
