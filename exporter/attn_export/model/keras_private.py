"""Every call of Keras's private API. tests/test_keras_private.py holds each to what is assumed here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import keras
from keras.src.api_export import REGISTERED_NAMES_TO_OBJS
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["get_keras_mask", "set_keras_mask"]

_ATTENTION_METHODS = (
    *("call", "_compute_attention", "_masked_softmax"),
    *("_compute_attention_mask", "_compute_causal_mask", "_compute_sliding_window_mask"),
)


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_variables(layer: Any) -> list[Any]:
    """Those that no sublayer holds."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def takes_training(layer: Any) -> bool:
    return bool(layer._call_has_training_arg)


def input_structure(model: Any) -> Any:
    """A functional or Sequential model's inputs, nested as its caller passes them."""
    return getattr(model, "_inputs_struct", model.inputs[0])


def built_shapes(layer: Any) -> list[Any]:
    """The shapes of the arguments of the call that built it."""
    return list((getattr(layer, "_build_shapes_dict", None) or {}).values())


def computes_as(layer: Any, stock: type) -> bool:
    """Whether an instance of a stock attention class leaves that class's maths as it is."""
    return all(getattr(type(layer), name, None) is getattr(stock, name, None) for name in _ATTENTION_METHODS)


def graph_of(layer: Any) -> Any:
    """The functional model that a layer is or, for a Sequential, runs; else None."""
    inner = getattr(layer, "_functional", layer)
    return inner if isinstance(inner, keras.Function) else None


def policy_override(policy: Any) -> dict[str, Any]:
    """The attributes that give a layer another dtype policy, without the setter's side effects."""
    return {"_dtype_policy": policy}


def input_conversion(graph: Any) -> tuple[str, Callable[[list[Any]], list[Any]]]:
    """The method with which a functional model casts its inputs to their declared types, and its name."""
    return "_convert_inputs_to_tensors", graph._convert_inputs_to_tensors


def without_input_checks() -> dict[str, Any]:
    """The attributes that let a model take inputs of other shapes than it declares."""
    return {"_assert_input_compatibility": lambda given: None}


def with_lookup_table(layer: Any, table: Any) -> Any:
    """A twin of a lookup layer that asks `table.lookup` in place of its hash table."""
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), lookup_table=table)
    return twin


def earlier_names() -> AbstractContextManager[Any]:
    """Early releases saved each recurrent layer with a name that 3.16's loader no longer finds."""
    names = {"keras.initializers.OrthogonalInitializer": keras.initializers.Orthogonal}
    return mock.patch.dict(REGISTERED_NAMES_TO_OBJS, names)


def zeroes_masked_weights(layer: Any) -> bool:
    """Whether a built MultiHeadAttention's own softmax gives a query that sees no key no weights."""
    return getattr(layer._softmax, "zeroes_masked", True)


def attention_axes(layer: Any) -> tuple[int, ...]:
    """Those that a built MultiHeadAttention attends over, counted from the batch."""
    return tuple(layer._attention_axes)
