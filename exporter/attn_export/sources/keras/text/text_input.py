"""Call a text model with ids, in place of the strings that its TextVectorization layer would read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from attn_export.model.original import Forward, Tensor, Tensors, keras_message
from attn_export.model.patches import replaced, walk
from attn_export.model.tracing import ancestors, without_building
from attn_export.sources.keras.text.standardizer import Step, steps_between
from attn_runtime.errors import AttnError


@dataclass(frozen=True)
class TextInput:
    input: str
    layer: Any
    steps: list[Step]  # what the model does to the text before that layer
    forward: Forward  # takes ids under the name of the text


def vectorizers(model: Any) -> dict[str, Any]:
    return {path: one for path, one in walk(model).items() if isinstance(one, keras.layers.TextVectorization)}


def text_input_of(model: Any, forward: Forward, specs: dict[str, tf.TensorSpec]) -> TextInput:
    """`specs` has each input of `forward`, and at least one is a string."""
    name, *others = (name for name, spec in specs.items() if spec.dtype == tf.string)
    layers = vectorizers(model)
    if others or len(layers) != 1:
        raise AttnError(
            f"the model has the string input(s) {', '.join(map(repr, [name, *others]))} and {len(layers)} "
            "TextVectorization layer(s); expected one of each, as neither format can look up strings. "
            "Export the part of the model that takes numbers."
        )
    ((path, layer),) = layers.items()
    config = layer.get_config()
    for setting, expected in (("output_mode", ("int",)), ("split", ("whitespace", "character"))):
        if config[setting] not in expected:
            found = getattr(config[setting], "__name__", config[setting])
            raise AttnError(
                f"layer {path!r} has {setting}={found!r}; expected {' or '.join(expected)}. "
                "Export the part of the model that comes after it."
            )

    def feeding(ids: Tensor, seen: Callable[[Tensor], Any], given: Tensors) -> Tensors:
        def call(inputs: Tensor) -> Tensor:
            seen(inputs)
            return tf.cast(ids, tf.int64)

        with replaced([(layer, call)]):
            return forward(given)

    steps: list[Step] = []

    def probe(given: Tensors, ids: Tensor) -> None:
        read: list[Tensor] = []
        outputs = feeding(ids, read.append, given)
        if len(read) != 1 or given[name].op in ancestors(outputs.values()):
            raise AttnError(
                f"input {name!r} must go through layer {path!r} once, and nowhere else. "
                "Export the part of the model that takes numbers."
            )
        steps[:] = steps_between(given[name], read[0], f"what the model does before layer {path!r}")

    ids = tf.TensorSpec([specs[name].shape[0], config["output_sequence_length"]], tf.int32)
    try:
        with without_building(model):
            tf.function(probe, autograph=False).get_concrete_function(specs, ids)
    except AttnError:
        raise
    except Exception as error:  # users' layers may raise anything
        raise AttnError(
            f"the model cannot be traced with text as {name!r}: {keras_message(error)}"
        ) from error

    def from_ids(given: Tensors) -> Tensors:
        blank = tf.fill([tf.shape(given[name])[0], *[1] * (specs[name].shape.rank - 1)], "")
        return feeding(given[name], lambda text: None, given | {name: blank})

    return TextInput(name, layer, steps, from_ids)
