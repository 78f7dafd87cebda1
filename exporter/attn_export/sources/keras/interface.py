"""Name a Keras model's inputs and outputs, and call it as `predict` does."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from attn_export.data.dataset import Data
from attn_export.model import keras_private
from attn_export.model.original import Forward, Tensors
from attn_export.sources.keras.precision import HALVES, in_float32
from attn_export.sources.keras.text.text_input import TextInput, text_input_of, vectorizers
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError

_INPUT_TYPES = ("float32", "int8", "int16", "int32", "int64", "uint8", "bool")
_IDS = "token_ids"  # stands for a model's only input, if that is text


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorSpec, ...]
    forward: Forward
    batch: int | None  # set if the model itself fixes it
    text: TextInput | None = None  # set if one of the inputs is the ids of a text

    def signature(self, batch: int, lengths: tuple[int, ...]) -> Signature:
        """Still without its outputs, and with one length for every free axis."""
        varies = any(spec.length_axes for spec in self.inputs)
        return Signature(self.inputs, (), batch, (Axis(SEQ, lengths),) if varies else ())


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
        structure, described = _inputs_of_subclass(model, data)
    if [dtype for _, dtype, _ in described] == ["string"]:
        described = [(_IDS, *described[0][1:])]

    def forward(given: Tensors) -> Tensors:
        results = _predict(
            model, keras.tree.pack_sequence_as(structure, [given[one[0]] for one in described])
        )
        flat = keras.tree.flatten(results)
        names = _leaf_names(results, _output_names(model, len(flat)))
        # ONNX has one name space for inputs and outputs.
        return {
            f"{name}_output" if name in given else name: _dense_output(name, one)
            for name, one in zip(names, flat, strict=True)
            if one is not None
        }

    batch = described[0][2][0] if _is_symbolic(model) else None
    specs, widened = tuple(_input_spec(*entry) for entry in described), in_float32(model, forward)
    if all(dtype != "string" for _, dtype, _ in described):
        return Interface(specs, widened, batch)
    raw = {name: tf.TensorSpec([batch or 1, *shape[1:]], dtype) for name, dtype, shape in described}
    text = text_input_of(model, widened, raw)
    return Interface(specs, text.forward, batch, text)


def _dense_output(name: str, output: Any) -> Any:
    """A dense tensor of real numbers."""
    if isinstance(output, tf.RaggedTensor | tf.SparseTensor):
        found = f"is a {type(output).__name__}"
    elif (output := tf.convert_to_tensor(output)).dtype == tf.string or output.dtype.is_complex:
        found = f"has type {output.dtype.name}"
    else:
        return output
    raise AttnError(f"output {name!r} {found}; expected an array of real numbers. End the model before it.")


def _is_symbolic(model: Any) -> bool:
    return bool(getattr(model, "inputs", None))


def _leaf_names(structure: Any, fallback: list[str]) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    return unique_names(
        ["_".join(map(str, path)) for path in paths] if isinstance(structure, dict) else fallback
    )


def unique_names(names: list[str]) -> list[str]:
    return [name if name not in names[:index] else f"{name}_{index}" for index, name in enumerate(names)]


def _output_names(model: Any, count: int) -> list[str]:
    if isinstance(model, keras.Sequential):
        return [model.layers[-1].name] * count
    return list(getattr(model, "output_names", None) or ["output"] * count)


def _inputs_of_subclass(model: Any, data: Data | None) -> tuple[Any, list[tuple[str, str, tuple[Any, ...]]]]:
    """A subclassed model declares no inputs, so the data, or else its first call, shows them."""
    if vectorizers(model):
        return 0, [(_IDS, "string", (None,))]
    built, *others = keras_private.built_shapes(model) or [None]
    is_list = isinstance(built, list | tuple) and not _is_shape(built)
    if data and not data.is_text:
        arrays = data.first if isinstance(data.first, dict) else {"x": data.first}
        names = list(arrays) if is_list else sorted(arrays)  # Keras flattens a dict in order of keys
        kinds = {"f": "float32", "b": "bool"}
        described = [
            (name, kinds.get(arrays[name].dtype.kind, "int32"), arrays[name].shape) for name in names
        ]
        is_keyed = isinstance(built, dict) or names[1:]
        return [0] * len(names) if is_list else dict.fromkeys(names, 0) if is_keyed else 0, described
    if others or not _is_shape(built):
        raise AttnError(
            f"{model.name!r} does not declare its inputs. Give --calibration data with a batch axis, "
            "or wrap it: keras.Model(inputs, model(inputs))."
        )
    return 0, [("x", "float32", tuple(built))]


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(size is None or isinstance(size, int) for size in value)


def _input_spec(name: str, dtype: str, shape: tuple[Any, ...]) -> TensorSpec:
    if dtype == "string":
        return TensorSpec(name, "int32", (BATCH, SEQ), role=Role.TOKENS)
    dtype = "float32" if dtype in (*HALVES, "float64") else dtype
    if dtype not in _INPUT_TYPES:
        raise AttnError(
            f"input {name!r} has type {dtype}; expected one of {', '.join(_INPUT_TYPES)}. "
            "Do such preprocessing outside the model."
        )
    sizes = (SEQ if size is None else size for size in shape[1:])
    return TensorSpec(name, dtype, (BATCH, *sizes))
