"""The child's program. Here `keras` and `tensorflow.keras` are tf-keras, so Keras 3 is out of reach."""

import inspect
import os
import runpy
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from attn_export.sources.keras2.messages import receive, send
from attn_runtime.arrays import Array

Reply = tuple[Any, list[Any]]  # what JSON can hold, and arrays
_NOT_LAYERS = ("InputLayer", "SlicingOpLambda", "TFOpLambda")


class SelfAttention(layers.Layer):
    """The documented layer, for --standard-attention."""

    def __init__(self, num_heads: int, d_model: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.num_heads, self.depth = num_heads, d_model // num_heads
        self.wq, self.wk, self.wv, self.dense = (layers.Dense(d_model) for _ in range(4))

    def call(self, x: Any) -> Any:
        rows, length = tf.shape(x)[0], tf.shape(x)[1]
        query, key, value = (
            tf.reshape(one(x), [rows, length, self.num_heads, self.depth])
            for one in (self.wq, self.wk, self.wv)
        )
        weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", query, key) / self.depth**0.5)
        context = tf.einsum("bhqk,bkhd->bqhd", weights, value)
        return self.dense(tf.reshape(context, [rows, length, self.dense.units])), weights


def _leaves(layer: Any) -> Iterator[Any]:
    """The layers that the file lists, in its order."""
    if type(layer).__name__ in ("Functional", "Sequential"):
        for inner in layer.layers:
            yield from _leaves(inner)
    elif type(layer).__name__ not in _NOT_LAYERS:
        yield layer


def _only_given_mask(*inputs: Any, attention_mask: Any = None, **others: Any) -> Any:
    return attention_mask


class Judge:
    """The order of calls: `define`, `load`, then `vectorize` for a text model or `choose` for one layer."""

    def __init__(self) -> None:
        self.custom: dict[str, Any] = {}
        self.ids: Any = None  # what the TextVectorization layer is made to return

    def define(self, arrays: list[Array], file: str | None, imports: dict[str, str], standard: bool) -> Reply:
        if file:
            sys.path.insert(0, str(Path(file).resolve().parent))
            defined = runpy.run_path(file).items()
            self.custom = {
                name: one
                for name, one in defined
                if callable(one) and not str(getattr(one, "__module__", "")).startswith("tf_keras.")
            }
            tf_keras.mixed_precision.set_global_policy("float32")
        self.custom |= {name: resolve_name(place) for name, place in imports.items()}
        if standard:
            self.custom["SelfAttention"] = SelfAttention
        return None, []

    def load(self, arrays: list[Array], path: str, attention_reads_masks: bool) -> Reply:
        with tf_keras.utils.custom_object_scope(self.custom):
            self.model = tf_keras.models.load_model(path, compile=False, safe_mode=True)
        self.layers = list(self.model._flatten_layers())
        for layer in self.layers:
            if layer.compute_dtype in ("float16", "bfloat16"):  # set in the user's code
                layer._set_dtype_policy("float32")
            if isinstance(layer, layers.MultiHeadAttention) and not attention_reads_masks:
                layer.supports_masking, layer._compute_attention_mask = False, _only_given_mask
        return None, []

    def vectorize(self, arrays: list[Array], texts: list[str]) -> Reply:
        """The ids of some texts. From then on the model takes ids in place of text."""
        (layer,) = (one for one in self.layers if isinstance(one, layers.TextVectorization))
        found, self.length = layer(tf.constant(texts)), layer.get_config()["output_sequence_length"]
        self.ids = tf.Variable(found, shape=[None, None])
        layer.call = lambda text: tf.ensure_shape(self.ids.read_value(), [None, self.length])
        return None, [found]

    def _inputs(self, arrays: list[Array]) -> Any:
        for index, declared in enumerate(self.model.inputs or ()):
            if declared.dtype == tf.string:
                ids = arrays[index].astype(np.int64)
                self.ids.assign(np.pad(ids, [(0, 0), (0, (self.length or ids.shape[1]) - ids.shape[1])]))
                arrays[index] = tf.fill([len(ids), *[1] * (declared.shape.rank - 1)], "")
        structure = getattr(self.model, "_nested_inputs", 0)
        return tf.nest.pack_sequence_as(structure, list(map(tf.convert_to_tensor, arrays)))

    def predict(self, arrays: list[Array]) -> Reply:
        return None, tf.nest.flatten(self.model.predict_on_batch(self._inputs(arrays)))

    def trace(self, arrays: list[Array]) -> Reply:
        """For each output of each call of a listed layer: that layer's index; the output and its mask."""
        calls: list[tuple[int, Any]] = []

        def call_and_record(index: int, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            calls.extend((index, one) for one in tf.nest.flatten(result) if tf.is_tensor(one))
            return result

        for index, layer in enumerate(_leaves(self.model)):
            patch.object(layer, "call", partial(call_and_record, index, layer.call)).start()
        self.model(self._inputs(arrays), training=False)
        patch.stopall()
        calls = [(index, one) for index, one in calls if one.dtype != tf.string]
        masks = (getattr(one, "_keras_mask", None) for _, one in calls)
        pairs = ((one, [] if mask is None else mask) for (_, one), mask in zip(calls, masks, strict=True))
        return [index for index, _ in calls], [array for pair in pairs for array in pair]

    def choose(self, arrays: list[Array]) -> Reply:
        """The attention layer with this query kernel. Names will not do: unnamed layers are numbered anew."""
        for layer in self.layers:
            query: Any = getattr(layer, "wq", getattr(layer, "_query_dense", None))
            if hasattr(query, "kernel") and np.array_equal(np.ravel(query.kernel), arrays[0].ravel()):
                self.attention = layer
                return None, []
        raise ValueError("none of its attention layers has the weights that were read for this one")

    def attend(self, arrays: list[Array], causal: bool = False) -> Reply:
        """As `attention_layers.call_alone`."""
        layer, (x, *mask) = self.attention, map(tf.constant, arrays)
        if isinstance(layer, layers.MultiHeadAttention):
            keys = tf.cast(mask[0], tf.bool)[:, None] if mask else None
            result = layer(x, x, attention_mask=keys, use_causal_mask=causal, return_attention_scores=True)
        else:
            required = [
                name
                for name, one in inspect.signature(layer.call).parameters.items()
                if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD
            ]
            unset = {name: None for name in required if "mask" in name or name == "training"}
            result = layer(*[x] * max(len(required) - len(unset), 1), **unset)
        return None, tf.nest.flatten(result)


_FAILURES = {
    "define": "your classes and functions must run on Keras 2 as well. There they raised",
    "load": "it cannot load the file:",
}


def main() -> None:
    parent = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # users' files may read their input
    sys.modules |= {name[3:]: one for name, one in sys.modules.items() if name.split(".")[0] == "tf_keras"}
    judge = Judge()
    while True:
        try:
            request, arrays = receive(parent)
        except EOFError, OSError:
            return
        try:
            value, results = getattr(judge, request["method"])(arrays, **request["settings"])
            send(parent, {"value": value}, list(map(np.asarray, results)))
        except (Exception, SystemExit) as error:  # users' code may raise anything
            cause = " ".join(str(error).split("Call arguments received")[0].split())[-400:]
            failure = _FAILURES.get(request["method"], "it cannot run the model:")
            send(parent, {"error": f"{failure} {type(error).__name__}: {cause}"})


if __name__ == "__main__":
    main()
