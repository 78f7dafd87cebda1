"""Build a model that Keras 2 saved from Keras 3's layers, set to compute what Keras 2's did."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from attn_export.model.attention_layers import is_attention
from attn_export.sources.keras.classes import RENAMED, stock_layer
from attn_export.sources.keras.contents import Contents, Entry
from attn_export.sources.keras.interface import unique_names
from attn_export.sources.keras.precision import to_float32
from attn_export.sources.keras2.functional import Functional, map_references, references, unwrapped
from attn_export.sources.keras2.operators import hard_sigmoid
from attn_export.sources.keras2.weights import load_weights

_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "dropout", "noise_shape", "rng_type")
_WITHOUT_EFFECT = {
    *("batch_input_shape", "input_length", "key_shape", "query_shape", "value_shape"),
    *("implementation", "robust_masking", "softmax_robust_masking", "trainable"),
}
# Settings that Keras 3 lacks, and the values at which they do nothing.
_NO_OP_VALUES = {"groups": 1, "ragged": False, "time_major": False}
AUGMENTING = [
    f"Random{what}" for what in ("Contrast", "Flip", "Height", "Rotation", "Translation", "Width", "Zoom")
]
_FUNCTIONS = ("activation", "recurrent_activation", "standardize", "split")


class UnknownClass(Exception):
    """Holds the name of a class or a function whose code is not at hand."""


@dataclass(frozen=True)
class _Builder:
    custom: Mapping[str, Any]

    def own(self, name: str) -> Any:
        return keras.saving.get_registered_object(name, dict(self.custom))

    def layer(self, entry: Entry) -> Any:
        name, config = entry["class_name"], dict(entry["config"])
        if name in ("Functional", "Model"):
            return Functional(config, self.layer)
        if name == "Sequential":
            inner = [self.layer(one) for one in config["layers"] if one["class_name"] != "InputLayer"]
            return keras.Sequential(inner, name=config["name"].replace("/", "_"))
        if name == "Lambda":
            raise ValueError("its Lambda layer is unsafe")
        config |= {"name": config["name"].replace("/", "_")} if "name" in config else {}
        config |= {"dtype": "float32"} if "float" in str(config.get("dtype")) else {}
        config.pop("batch_input_shape", None)
        is_stock = str(entry.get("module")).startswith(("keras", "tf_keras"))
        if not is_stock and (own := self.own(entry.get("registered_name") or name)):
            with keras.saving.custom_object_scope(dict(self.custom)):
                layer = own.from_config(config)
            layer.name = entry.get("name", layer.name).replace("/", "_")  # its config may lack it
            return layer
        if name in AUGMENTING:  # outside training these only cast
            return keras.layers.Activation(to_float32, name=config["name"])
        if name == "Discretization":  # Keras 3 would cast the input to the output's type
            config["dtype"] = "float32"
        if name == "ThresholdedReLU":
            return keras.layers.ReLU(threshold=config["theta"], name=config["name"])
        if (stock := stock_layer(name)) is None:
            raise UnknownClass(name)
        layer = stock(**self.settings(stock, config))
        if not config.get("trainable", True):  # it decides the order of the tensors in an .h5 file
            layer.trainable = False
        return layer

    def settings(self, stock: Any, config: dict[str, Any]) -> dict[str, Any]:
        known = inspect.signature(stock.__init__).parameters
        settings: dict[str, Any] = {}
        for key, value in config.items():
            if key.endswith(_FOR_TRAINING) or key in _WITHOUT_EFFECT:
                continue  # with no dropout, rows that attend to nothing get equal weights, as in Keras 2
            if key in _NO_OP_VALUES and key not in known:
                if value != _NO_OP_VALUES[key]:
                    raise ValueError(f"layer {config['name']!r} has {key}={value}, which Keras 3 lacks")
            elif key in ("rate", "stddev"):  # of noise in training; Keras 3 allows less
                settings[key] = 0.0
            elif key in _FUNCTIONS:
                settings[key] = self.function(value)
            elif key in ("layer", "backward_layer", "cell") and value:
                settings[key] = self.layer(value)
            elif key == "cells":
                settings[key] = list(map(self.layer, value))
            elif key == "axis" and stock is keras.layers.BatchNormalization:
                settings[key] = unwrapped(value)
            elif key == "ngrams" and isinstance(value, list):
                settings[key] = tuple(value)
            else:
                settings[RENAMED.get(stock.__name__, {}).get(key, key)] = value
        return settings

    def function(self, value: Any) -> Any:
        if isinstance(value, dict) and value["class_name"] == "__lambda__":
            raise ValueError("its lambda is unsafe")
        if isinstance(value, dict) and value["class_name"] != "function":
            return self.layer(value)
        name = value["config"] if isinstance(value, dict) else value
        found = name and self.own(name)
        if not found and isinstance(value, dict) and not hasattr(keras.activations, name):
            raise UnknownClass(name)
        return found or (hard_sigmoid if name == "hard_sigmoid" else name)


def _input(config: dict[str, Any]) -> Any:
    dtype = "float32" if "float" in str(config["dtype"]) else config["dtype"]
    return keras.Input(
        batch_shape=config["batch_input_shape"], dtype=dtype, name=config["name"].replace("/", "_")
    )


def _leaves(layer: Any) -> Iterator[Any]:
    if isinstance(layer, Functional) or type(layer) is keras.Sequential:
        for inner in layer.layers:
            yield from _leaves(inner)
    else:
        yield layer


def rebuild(contents: Contents, custom: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The model, and the layers that the file lists, in its order."""
    kind, config = contents.config["class_name"], contents.config["config"]
    if kind not in ("Functional", "Model", "Sequential"):
        raise ValueError(f"it is a subclassed Keras 2 model, {kind!r}")
    body = _Builder(custom).layer(contents.config)
    if kind == "Sequential":
        first = config["layers"][0]["config"]
        shape = first.get("batch_input_shape") or config.get("build_input_shape")
        if shape is None:
            raise ValueError("it was saved before it was built")
        model = keras.Sequential([_input(first | {"batch_input_shape": shape}), *body.layers], name=body.name)
    else:
        entries = {entry["name"]: entry["config"] for entry in config["layers"]}
        inputs = unwrapped(map_references(lambda one: _input(entries[one[0]]), config["input_layers"]))
        model = keras.Model(inputs, _outputs(body, inputs, config), name=body.name)
    load_weights(body, contents)
    return model, list(_leaves(body))


def _outputs(body: Any, inputs: Any, config: dict[str, Any]) -> Any:
    """Under the names that they had."""
    (first, *others), sinks = body.wiring.steps.values(), references(config["output_layers"])
    if not others and is_attention(first) and not isinstance(first, keras.layers.MultiHeadAttention):
        # A model that only wraps a layer is exported as that layer.
        results = keras.tree.flatten(first(inputs))
        return [results[index] for _, _, index in sinks]
    outputs = body(inputs)
    if isinstance(outputs, dict):
        return outputs
    names = unique_names([name.replace("/", "_") for name, *_ in sinks])
    pairs = zip(names, keras.tree.flatten(outputs), strict=True)
    return unwrapped([keras.layers.Identity(name=name)(output) for name, output in pairs])
