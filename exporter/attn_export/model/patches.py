"""Run a Keras model with some layers' `call` replaced, wherever they are nested, and leave it as it was."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from attn_export.model.keras_private import sublayers

_ONE_AT_A_TIME = threading.RLock()  # two exports may share layers, and the converters have global state


def walk(root: Any) -> dict[str, Any]:
    """Every layer once, parents first, by its path of names below the root."""
    found: dict[str, Any] = {}
    visited: set[int] = set()

    def visit(layer: Any, path: str) -> None:
        if id(layer) in visited:
            return
        visited.add(id(layer))
        while path in found:
            path += "_"
        found[path] = layer
        for child in sublayers(layer):
            visit(child, child.name if layer is root else f"{path}/{child.name}")

    visit(root, root.name)
    return found


@contextmanager
def float32_by_default() -> Iterator[None]:
    """New layers are float32 here, and the caller gets their global policy back. It belongs to the thread."""
    theirs = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(theirs)


@contextmanager
def preserved(source: Any) -> Iterator[None]:
    """Restore the attributes of a user's layers afterwards, whatever their `call` stores in them."""
    with _ONE_AT_A_TIME, float32_by_default():
        layers = walk(source).values() if isinstance(source, keras.layers.Layer) else ()
        saved = [(vars(layer), dict(vars(layer))) for layer in layers]
        try:
            yield
        finally:
            for attributes, before in saved:
                attributes.update(before)
                for name in attributes.keys() - before.keys():
                    del attributes[name]


def _in_one_thread(thread: int, ours: Any, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)


def in_this_thread(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_in_one_thread, threading.get_ident(), ours, theirs)


@contextmanager
def overridden(changes: Iterable[tuple[Any, Mapping[str, Any]]]) -> Iterator[None]:
    """Set objects' attributes for a while, unseen by Keras's tracking."""
    with ExitStack() as stack:
        for owner, new in changes:
            attributes = vars(owner)
            for name, value in new.items():
                if name in attributes:
                    stack.callback(attributes.__setitem__, name, attributes[name])
                else:
                    stack.callback(attributes.pop, name)
                attributes[name] = value
        yield


def replaced(
    calls: Iterable[tuple[Any, Callable[..., Any]]], method: str = "call"
) -> AbstractContextManager[None]:
    """Shadow each layer's `call`, for this thread. Keras's wrapper still handles masks, casts and scopes."""
    return overridden(
        (layer, {method: in_this_thread(call, getattr(layer, method))}) for layer, call in calls
    )


@contextmanager
def observed(watchers: Iterable[tuple[Any, Callable[..., None]]]) -> Iterator[None]:
    """Show each watcher its layer's arguments before the layer runs."""

    def watch_then_call(watch: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch(*args, **kwargs)
        return call(*args, **kwargs)

    with replaced([(layer, partial(watch_then_call, watch, layer.call)) for layer, watch in watchers]):
        yield


@contextmanager
def recorded_calls(layers: Mapping[Any, Any]) -> Iterator[list[tuple[Any, Any, Any]]]:
    """A list that gets (the layer's key, its arguments, its result) as each call of these layers ends."""
    calls: list[tuple[Any, Any, Any]] = []

    def call_and_record(key: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        calls.append((key, (args, kwargs), result))
        return result

    with replaced([(layer, partial(call_and_record, key, layer.call)) for key, layer in layers.items()]):
        yield calls
