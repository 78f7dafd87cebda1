"""A Keras 2 functional model, as one Keras 3 layer that makes the same calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from attn_export.model.keras_private import get_keras_mask, set_keras_mask
from attn_export.model.original import Tensor
from attn_export.sources.keras.contents import Entry
from attn_export.sources.keras2.operators import operator

_CONSTANT = "_CONSTANT_VALUE"
OPERATORS = ("TFOpLambda", "SlicingOpLambda")


@dataclass(frozen=True)
class _Wiring:
    """Kept in a plain object, as Keras would wrap and search a layer's lists and dicts."""

    config: dict[str, Any]
    steps: dict[str, Any]  # by name: a layer or a function


def is_reference(value: Any) -> bool:
    """[layer, which of its calls, which of its outputs], and perhaps the keywords of its reader."""
    is_short = isinstance(value, list | tuple) and len(value) in (3, 4)
    return is_short and isinstance(value[0], str) and isinstance(value[1], int)


def map_references(function: Callable[[Any], Any], value: Any) -> Any:
    if is_reference(value):
        return function(value)
    if isinstance(value, dict):
        return {key: map_references(function, inner) for key, inner in value.items()}
    return [map_references(function, inner) for inner in value] if isinstance(value, list | tuple) else value


def references(value: Any) -> list[Any]:
    found: list[Any] = []
    map_references(found.append, value)
    return found


def unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class Functional(keras.layers.Layer):
    """Named as in Keras 2, whose files keep weights under the names of classes."""

    def __init__(self, config: dict[str, Any], build: Callable[[Entry], Any]) -> None:
        super().__init__(name=config["name"].replace("/", "_"), trainable=config.get("trainable", True))
        steps = {
            entry["name"]: operator(entry["config"]["function"])
            if entry["class_name"] in OPERATORS
            else build(entry)
            for entry in config["layers"]
            if entry["class_name"] != "InputLayer"
        }
        self.layers = [step for step in steps.values() if isinstance(step, keras.layers.Layer)]
        self.wiring = _Wiring(config, steps)
        self.supports_masking = True

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The layers inside have set the outputs' masks."""

    def call(self, inputs: Any) -> Any:
        config = self.wiring.config
        entries = {entry["name"]: entry for entry in config["layers"]}
        sources = config["input_layers"]
        sources = (
            [sources[key] for key in sorted(sources)] if isinstance(sources, dict) else references(sources)
        )
        results: dict[tuple[str, int], list[Tensor]] = {}
        for (name, *_), x in zip(sources, keras.tree.flatten(inputs), strict=True):
            dtype = entries[name]["config"]["dtype"]
            results[name, 0] = [cast := tf.cast(x, "float32" if "float" in dtype else dtype)]
            set_keras_mask(cast, get_keras_mask(x))

        def read(reference: Any) -> Any:
            name, call, output = reference[:3]
            if name == _CONSTANT:
                return tf.constant(output) if isinstance(output, list) else output
            return results[name, call][output]

        # A model's own inputs count as its first call.
        waiting = {
            (name, index): node
            for name, entry in entries.items()
            for index, node in enumerate(entry["inbound_nodes"], _has_own_inputs(entry))
        }
        while waiting:
            before = len(waiting)
            for (name, index), node in list(waiting.items()):
                settings = dict(*references(node)[0][3:])
                if all(
                    one[0] == _CONSTANT or tuple(one[:2]) in results for one in references([node, settings])
                ):
                    given = map_references(read, node), map_references(read, settings)
                    results[name, index] = keras.tree.flatten(self._run(self.wiring.steps[name], *given))
                    del waiting[name, index]
            if len(waiting) == before:
                raise ValueError(f"layer {next(iter(waiting))[0]!r} reads a tensor that no layer makes")
        return unwrapped(map_references(read, config["output_layers"]))

    def _run(self, step: Any, first: Any, settings: dict[str, Any]) -> Any:
        if not isinstance(step, keras.layers.Layer):
            return step(first, **settings)
        if settings.get("training"):
            raise ValueError(
                f"layer {step.name!r} is called with training=True, so no file can match `predict`"
            )
        if isinstance(step, keras.layers.RNN | keras.layers.Bidirectional) and len(first) > 1:
            # Keras 2 lists the initial state after the sequence, and Keras 3 takes it by name.
            settings = {key: value for key, value in settings.items() if value is not None}
            return step(first[0], initial_state=first[1:], **settings)
        return step(unwrapped(first), **settings)


def _has_own_inputs(entry: Entry) -> int:
    inner = (
        entry["config"].get("layers")
        if entry["class_name"] in ("Functional", "Model", "Sequential")
        else None
    )
    return int(inner[0]["class_name"] == "InputLayer") if inner else 0
