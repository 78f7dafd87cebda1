"""Integer-only files against the stock converter's, on TFLite Micro's kernels and through Vela."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import attn_export
from attn_export.firmware.needs import firmware_of
from attn_export.formats.reader import read_model
from attn_export.model.patches import overridden, replaced, walk
from attn_runtime.arrays import Array
from attn_runtime.console import InternalError, captured
from attn_runtime.errors import AttnError
from attn_runtime.verify.measures import decibels, energy
from benchmarks.small_models import DEVELOPMENT, REPORTED, SmallModel
from benchmarks.tables import Row
from benchmarks.workloads import BUILD

CALIBRATION, ARENA = 400, 8 << 20


def _norm(layer: Any, x: Any) -> Any:
    """Keras's own has a SQUARE, which the converter leaves in float. It makes one of x * x too."""
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(centred * (0.5 * centred), -1, keepdims=True) * 2
    return centred * tf.math.rsqrt(variance + layer.epsilon) * layer.gamma + layer.beta


def stock(model: Any, calibration: Array, bits: int) -> bytes:
    """The stock converter's file, with the two operators respelled that would keep it off TFLite Micro."""
    every = walk(model).values()
    norms = [(one, partial(_norm, one)) for one in every if isinstance(one, keras.layers.LayerNormalization)]
    gelus = [one for one in every if getattr(one, "activation", None) is keras.activations.gelu]
    spec = tf.TensorSpec((1, *calibration.shape[1:]), calibration.dtype)
    with (
        replaced(norms),
        overridden((one, {"activation": lambda z: z * tf.sigmoid(1.702 * z)}) for one in gelus),
    ):
        concrete = tf.function(lambda x: model(x), autograph=False).get_concrete_function(spec)
    holder = tf.Module()
    holder.captured = list(concrete.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], holder)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([one[None]] for one in calibration)
    sets = tf.lite.OpsSet
    converter.target_spec.supported_ops = [
        sets.TFLITE_BUILTINS_INT8
        if bits == 8
        else sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    ]
    converter.inference_output_type = tf.as_dtype(f"int{bits}")
    if calibration.dtype.kind == "f":
        converter.inference_input_type = converter.inference_output_type
    return bytes(converter.convert())


def answers(content: bytes, x: Array, on_micro: bool) -> Array:
    """As firmware would get them: with nothing but the scales in the file."""
    from ai_edge_litert.interpreter import Interpreter
    from tflite_micro import runtime

    interpreter = Interpreter(model_content=content)
    (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero), limits, found = given["quantization"], np.iinfo(given["dtype"]), []
    integers = np.clip(np.rint(x / (scale or 1)) + zero, limits.min, limits.max).astype(given["dtype"])
    micro = (
        runtime.Interpreter.from_bytes(content, arena_size=ARENA)
        if on_micro
        else interpreter.allocate_tensors()
    )
    for one in integers[:, None]:
        if on_micro:
            micro.set_input(one, 0)
            micro.invoke()
            found.append(micro.get_output(0))
        else:
            interpreter.set_tensor(given["index"], one)
            interpreter.invoke()
            found.append(interpreter.get_tensor(made["index"]))
    scale, zero = made["quantization"]
    return (np.concatenate(found).astype(np.float32) - zero) * scale


def _score(outputs: Array, y: Array) -> str:
    return (
        f"MAE {np.abs(outputs - y).mean():.3f}"
        if y.dtype.kind == "f"
        else f"{(outputs.argmax(1) == y).mean():.1%}"
    )


def measured(content: bytes, x: Array, y: Array, expected: Array) -> Row:
    firmware = firmware_of(read_model(content, "the file"), content)
    found = answers(content, x, not firmware.obstacles)
    left = ", ".join(f"{count} {kind}" for kind, count in (firmware.npu_left or {}).items())
    return {
        "snr_db": decibels(energy(expected), energy(found - expected)),
        "score": _score(found, y),
        "float's": _score(expected, y),
        "flash kB": firmware.flash_bytes / 1e3,
        "arena kB": firmware.arena_bytes / 1e3 if firmware.arena_bytes else firmware.obstacles[0],
        "thousand cycles": (firmware.npu_cycles or 0) / 1e3,
        "on the CPU": firmware.npu_error or left or ("none" if firmware.npu_cycles else ""),
    }


def ours(model: Any, calibration: Array, bits: int | None) -> bytes:
    out = BUILD / "integer-only"
    attn_export.export(model, precision="integer-only", activations=bits, calibration=calibration, out=out)
    return (out / "model.tflite").read_bytes()


_FILES: dict[str, Callable[[Any, Array], bytes]] = {
    "ours": partial(ours, bits=None),
    "stock int8": partial(stock, bits=8),
    "ours, 16 bits": partial(ours, bits=16),
    "stock 16x8": partial(stock, bits=16),
}


def _rows(models: Mapping[str, SmallModel]) -> Iterator[Row]:
    for name, recipe in models.items():
        known, (x, y) = recipe.split()
        model, calibration = recipe.trained(*known), known[0][:CALIBRATION]
        expected = model.predict(x, verbose=0)
        for file, make in _FILES.items():
            row, start = {"model": name, "file": file}, time.perf_counter()
            try:
                with captured(1, 2):
                    content = make(model, calibration)
            except (AttnError, InternalError) as error:
                yield row | {"score": f"no file: {str(error.__cause__ or error)[:70]}"}
                continue
            seconds = time.perf_counter() - start
            yield row | measured(content, x, y, expected) | {"export s": seconds}


def integer_only() -> list[Row]:
    return list(_rows(REPORTED))


def integer_only_development() -> list[Row]:
    return list(_rows(DEVELOPMENT))
