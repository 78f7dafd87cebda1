"""Name a Keras model's inputs and outputs, and call it as `predict` does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import keras

from attn_export.data.reading import Data
from attn_export.model import keras_private
from attn_export.model.original import Forward, Tensors
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError

_INPUT_TYPES = ("float32", "int32", "int64", "uint8", "bool")


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorSpec, ...]
    forward: Forward
    batch: int | None  # set if the model itself fixes it

    def signature(self, batch: int, lengths: tuple[int, ...]) -> Signature:
        """Still without its outputs."""
        varies = any(spec.length_axes for spec in self.inputs)
        return Signature(self.inputs, (), batch, (Axis(SEQ, lengths),) * varies)


def _predict(model: Any, inputs: Any) -> Any:
    if isinstance(model, keras.Model):
        return model.predict_step(keras.utils.pack_x_y_sample_weight(inputs))
    return model(inputs, training=False) if keras_private.takes_training(model) else model(inputs)


def interface_of(model: Any, data: Data | None) -> Interface:
    if _is_symbolic(model):
        structure = keras_private.input_structure(model)
        tensors = keras.tree.flatten(structure)
        names = _leaf_names(structure, [tensor.name for tensor in tensors])
        described = [
            (name, tensor.dtype, tuple(tensor.shape)) for name, tensor in zip(names, tensors, strict=True)
        ]
    else:
        structure, described = _described_by_use(model, data)
    specs = tuple(_input_spec(*entry) for entry in described)

    def forward(given: Tensors) -> Tensors:
        results = _predict(
            model, keras.tree.pack_sequence_as(structure, [given[spec.name] for spec in specs])
        )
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
    shapes = keras_private.built_shapes(model)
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
    sizes = (SEQ if size is None else size for size in shape[1:])
    return TensorSpec(name, dtype, (BATCH, *sizes), role=Role.MASK if "mask" in name.lower() else Role.VALUES)
