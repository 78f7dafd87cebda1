"""Name a Keras model's inputs and outputs, and find out their shapes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.data.reading import Data
from attn_export.lowering.tracing import input_specs
from attn_export.original import Forward, Tensors, keras_message
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError
from attn_runtime.manifest import BATCH, SEQ, Signature, TensorSpec
from attn_runtime.parity import decibels, energy

_INPUT_TYPES = ("float32", "int32", "int64", "uint8", "bool")
_EXACT_DB = 90


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorSpec, ...]
    forward: Forward
    batch: int | None  # set if the model itself fixes it


def interface_of(model: Any, data: Data | None) -> Interface:
    if _is_symbolic(model):
        structure = getattr(model, "_inputs_struct", model.inputs[0])
        tensors = keras.tree.flatten(structure)
        names = _leaf_names(structure, [tensor.name for tensor in tensors])
        described = [
            (name, tensor.dtype, tuple(tensor.shape)) for name, tensor in zip(names, tensors, strict=True)
        ]
    else:
        structure, described = _described_by_use(model, data)
    specs = tuple(_input_spec(*entry) for entry in described)

    def forward(given: Tensors) -> Tensors:
        results = model(keras.tree.pack_sequence_as(structure, [given[spec.name] for spec in specs]))
        flat = keras.tree.flatten(results)
        names = _leaf_names(results, _output_names(model, len(flat)))
        # ONNX has one name space for inputs and outputs.
        return {
            f"{name}_output" if name in given else name: one for name, one in zip(names, flat, strict=True)
        }

    return Interface(specs, forward, described[0][2][0] if _is_symbolic(model) else None)


def _is_symbolic(model: Any) -> bool:
    return bool(getattr(model, "inputs", None))


def _leaf_names(structure: Any, fallback: list[str]) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    keyed = isinstance(structure, dict)
    names = ["_".join(map(str, path)) for path in paths] if keyed else fallback
    return [name if name not in names[:index] else f"{name}_{index}" for index, name in enumerate(names)]


def _output_names(model: Any, count: int) -> list[str]:
    if isinstance(model, keras.Sequential):
        return [model.layers[-1].name] * count
    return list(getattr(model, "output_names", None) or ["output"] * count)


def _described_by_use(model: Any, data: Data | None) -> tuple[Any, list[tuple[str, str, tuple[Any, ...]]]]:
    """A subclassed model declares no inputs, so the data, or else its first call, shows them."""
    if data and not data.is_text:
        arrays = dict(sorted(data.first.items())) if isinstance(data.first, dict) else {"x": data.first}
        described = [
            (name, {"f": "float32", "b": "bool"}.get(array.dtype.kind, "int32"), array.shape)
            for name, array in arrays.items()
        ]
        return dict.fromkeys(arrays, 0) if len(arrays) > 1 else 0, described
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if len(shapes) != 1 or not all(size is None or isinstance(size, int) for size in shapes[0]):
        raise AttnError(
            f"{model.name!r} does not declare its inputs. Give --calibration data with a batch axis, "
            "or wrap it: keras.Model(inputs, model(inputs))."
        )
    return 0, [("x", "float32", tuple(shapes[0]))]


def _input_spec(name: str, dtype: str, shape: tuple[Any, ...]) -> TensorSpec:
    if dtype not in _INPUT_TYPES:
        raise AttnError(
            f"input {name!r} has type {dtype}; expected one of {', '.join(_INPUT_TYPES)}. "
            "Do such preprocessing outside the model."
        )
    return TensorSpec(name, dtype, (BATCH, *(SEQ if size is None else size for size in shape[1:])))


def probe_inputs(specs: tuple[TensorSpec, ...], batch: int, length: int) -> Arrays:
    """Values that are valid as features, as token ids and as a mask that keeps everything."""
    random = np.random.default_rng(0)
    return {
        spec.name: (1 + random.random(spec.sized(batch, length)) * ("mask" not in spec.name)).astype(
            spec.dtype
        )
        for spec in specs
    }


def _traced_outputs(forward: Forward, signature: Signature, length: int) -> Tensors:
    names = [spec.name for spec in signature.inputs]
    order: list[str] = []

    def function(*tensors: Any) -> list[Any]:
        outputs = forward(dict(zip(names, tensors, strict=True)))
        order[:] = outputs
        return list(outputs.values())

    traced = tf.function(function, autograph=False).get_concrete_function(*input_specs(signature, length))
    return dict(zip(order, traced.structured_outputs, strict=True))


def with_outputs(forward: Forward, signature: Signature) -> Signature:
    """Fill in the outputs by tracing at two lengths, and learn whether padding is exact."""
    longest = signature.lengths[-1]
    shorter = signature.lengths[0] if signature.lengths[1:] else (longest + 1) // 2
    try:
        long = _traced_outputs(forward, signature, longest)
    except Exception as error:  # users' layers may raise anything
        raise AttnError(f"the model cannot run as a static graph: {keras_message(error)}") from error
    try:
        short = _traced_outputs(forward, signature, shorter) if shorter != longest else long
    except Exception:  # it takes one length only; if more were asked for, conversion says so
        short, shorter = long, longest
    outputs = []
    for name, tensor in long.items():
        if not tensor.shape.rank or tensor.shape[0] not in (None, signature.batch):
            raise AttnError(
                f"output {name!r} has shape {tensor.shape}; expected the batch as its first axis."
            )
        pairs = zip(tensor.shape[1:], short[name].shape[1:], strict=True)
        shape = (a if a == b else SEQ if (a, b) == (longest, shorter) else None for a, b in pairs)
        outputs.append(TensorSpec(name, tensor.dtype.name, (BATCH, *shape)))
    signature = replace(signature, outputs=tuple(outputs))
    return _with_padding(forward, signature) if shorter != longest else signature


def _with_padding(forward: Forward, signature: Signature) -> Signature:
    if any(None in spec.shape for spec in signature.outputs):
        return signature
    length = min(signature.lengths[0], 64)
    for real in {length // 2, length - 1, 1} - {0}:
        short = probe_inputs(signature.inputs, signature.batch, real)
        try:
            expected, padded = (
                {
                    name: np.asarray(one)
                    for name, one in forward(keras.tree.map_structure(tf.constant, feed)).items()
                }
                for feed in (short, inputs.pad(signature.inputs, short, length))
            )
            trimmed = inputs.trim(signature.outputs, padded, real)
            errors = {name: np.subtract(trimmed[name], one, dtype=float) for name, one in expected.items()}
        except Exception:  # a model that cannot take these lengths cannot be padded to them
            return signature
        if not all(
            decibels(energy(expected[name]), energy(error)) >= _EXACT_DB for name, error in errors.items()
        ):
            return signature
    masks = [spec.name for spec in signature.inputs if "mask" in spec.name and spec.shape == (BATCH, SEQ)]
    if length == 1 or len(masks) != 1:
        return replace(signature, pads=length > 1)
    specs = (replace(spec, default=1) if spec.name == masks[0] else spec for spec in signature.inputs)
    return replace(signature, inputs=tuple(specs), pads=True, mask=masks[0])
