"""Run a Keras model with some layers' `call` replaced, wherever they are nested."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from attn_export.lowering.dialect import Dialect
from attn_export.lowering.sites import Plan, Site
from attn_export.original import Forward, Original, Tensors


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
        for child in layer._flatten_layers(include_self=False, recursive=False):
            visit(child, child.name if layer is root else f"{path}/{child.name}")

    visit(root, root.name)
    return found


@contextmanager
def replaced(calls: Iterable[tuple[Any, Callable[..., Any]]]) -> Iterator[None]:
    """Shadow each layer's `call`. Keras's own wrapper still handles masks, casts and name scopes."""
    with ExitStack() as stack:
        for layer, call in calls:
            attributes = vars(layer)
            if "call" in attributes:
                stack.callback(attributes.__setitem__, "call", attributes["call"])
            else:
                stack.callback(attributes.pop, "call")
            attributes["call"] = call
        yield


@contextmanager
def observed(watchers: Iterable[tuple[Any, Callable[..., None]]]) -> Iterator[None]:
    """Show each watcher its layer's arguments before the layer runs."""

    def watch_then_call(
        watch: Callable[..., None], call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        watch(*args, **kwargs)
        return call(*args, **kwargs)

    with replaced([(layer, partial(watch_then_call, watch, layer.call)) for layer, watch in watchers]):
        yield


def lowered(original: Original, sites: Sequence[Site], plan: Plan, dialect: Dialect) -> Forward:
    """The original's forward pass, with these sites following the plan."""

    def forward(inputs: Tensors) -> Tensors:
        with replaced((site.layer, partial(site.run, plan, dialect)) for site in sites):
            return original.forward(inputs)

    return forward
