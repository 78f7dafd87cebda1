"""Tell the user's classes in a file from Keras's own, which may have the same names."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from typing import Any
from unittest.mock import patch

import keras

from attn_export.model.patches import in_this_thread
from attn_export.sources.keras.contents import Contents, Entry
from attn_runtime.errors import AttnError, first_line

_KERAS, _HUB = ("keras", "tf_keras"), ("keras_hub", "keras_nlp")
GENERIC = {"name", "dtype", "trainable"}
_COMMON = {"self", "args", "kwargs", *GENERIC}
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


def _has_stock_settings(entry: Entry, stock: Any) -> bool:
    """Whether it has a third of the stock layer's settings, as old releases do and users' classes seldom."""
    expected = set(inspect.signature(stock.__init__).parameters) - _COMMON
    found = {RENAMED.get(stock.__name__, {}).get(key, key) for key in entry["config"]}
    return stock is keras.layers.InputLayer or 3 * len(expected & found) >= len(expected)


def class_with_stock_name(contents: Contents, given: Collection[str]) -> str | None:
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
        if _package(entry) not in _KERAS if has_module else not _has_stock_settings(entry, stock):
            return str(name)
    return None


@contextmanager
def lenient_constructors() -> Iterator[None]:
    """Keras saves `name`, `trainable` and `dtype` even for a class whose __init__ does not take them."""

    def from_config(stock: Any, kind: Any, config: Entry, *args: Any, **kwargs: Any) -> Any:
        taken = inspect.signature(kind.__init__).parameters
        if "layers" in config or any(one.kind is one.VAR_KEYWORD for one in taken.values()):
            return stock(kind, config, *args, **kwargs)
        spare = {key: config[key] for key in GENERIC - set(taken) if key in config}
        layer = stock(kind, {key: config[key] for key in config if key not in spare}, *args, **kwargs)
        layer.name = spare.get("name", layer.name)
        if not spare.get("trainable", True):  # it decides the order of the tensors in an .h5 file
            layer.trainable = False
        return layer

    with ExitStack() as stack:
        for base in (keras.Model, keras.layers.Layer):
            stock = base.from_config.__func__
            either = wraps(stock)(in_this_thread(partial(from_config, stock), stock))
            stack.enter_context(patch.object(base, "from_config", classmethod(either)))
        yield


def import_keras_hub_if_used(contents: Contents, label: str) -> None:
    """Importing it registers its classes."""
    for entry in contents.entries():
        if _package(entry) in _HUB or entry["class_name"].partition(">")[0] in _HUB:
            try:
                import_module("keras_hub")
            except ImportError as error:
                raise AttnError(
                    f"{label} uses keras-hub's {entry['class_name']}, and that package does not import here "
                    f"({first_line(error)}). Run `pip install '.[keras-hub]'`."
                ) from None
            return
