"""Tell whose each class in a file is, before Keras takes a look-alike for one of its own."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from importlib import import_module
from typing import Any

import keras

from attn_export.sources.keras.saved.contents import Contents, Entry
from attn_runtime.errors import AttnError, first_line

_KERAS, _HUB = ("keras", "tf_keras"), ("keras_hub", "keras_nlp")
_COMMON = {"self", "args", "kwargs", "name", "dtype", "trainable"}
RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}}  # settings, from Keras 2 to 3


def stock_layer(name: str) -> Any:
    found = getattr(keras.layers, name, None)
    return found if isinstance(found, type) and issubclass(found, keras.layers.Layer) else None


def operation_of(entry: Entry) -> type | None:
    """For a step such as `x + y` in an .h5 file of Keras 3, which names it as it would the layer Add."""
    nodes = entry.get("inbound_nodes")
    if "module" in entry or "trainable" in entry["config"] or not (nodes and isinstance(nodes[0], dict)):
        return None
    return next((kind for kind in _operations(keras.Operation) if kind.__name__ == entry["class_name"]), None)


def _operations(base: type) -> Iterator[type]:
    kind: type
    for kind in base.__subclasses__():
        if kind.__module__.startswith("keras.") and kind is not keras.layers.Layer:
            yield kind
            yield from _operations(kind)


def _package(entry: Entry) -> str:
    return str(entry.get("module") or "").partition(".")[0]


def _resembles(entry: Entry, stock: Any) -> bool:
    """Releases add settings, so a third of today's will do. A user's own class seldom has that many."""
    expected = set(inspect.signature(stock.__init__).parameters) - _COMMON
    found = {RENAMED.get(stock.__name__, {}).get(key, key) for key in entry["config"]}
    return stock is keras.layers.InputLayer or 3 * len(expected & found) >= len(expected)


def look_alike(contents: Contents, given: Collection[str]) -> str | None:
    """The name of a class of the user's, if it is a stock layer's name too and they gave no code for it."""
    for entry in contents.entries():
        name, stock = entry["class_name"], None if operation_of(entry) else stock_layer(entry["class_name"])
        registered = entry.get("registered_name") or name
        if (
            stock is None
            or name in given
            or registered in given
            or keras.saving.get_registered_object(registered)
        ):
            continue
        has_module = contents.legacy is None and "module" in entry
        if _package(entry) not in _KERAS if has_module else not _resembles(entry, stock):
            return str(name)
    return None


def import_keras_hub_if_used(contents: Contents, label: str) -> None:
    """Importing it registers its classes."""
    for entry in contents.entries():
        if _package(entry) in _HUB or entry["class_name"].partition(">")[0] in _HUB:
            try:
                import_module("keras_hub")
            except ImportError as error:
                raise AttnError(
                    f"{label} uses keras-hub's {entry['class_name']}, and that package does not import here "
                    f"({first_line(error)}). Run `pip install '.[keras-hub]'`, which also picks a "
                    "release of Keras that fits it."
                ) from None
            return
