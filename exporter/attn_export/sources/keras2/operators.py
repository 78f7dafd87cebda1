"""The steps of a Keras 2 graph that have no weights, and that Keras 3 lacks or does differently."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import keras
import tensorflow as tf

from attn_export.model.original import Tensor

# A file names the function that each `x + y` or `tf.reshape(x)` calls. Only arithmetic may be named.
_ARITHMETIC = re.compile(
    r"""(compat\.v1\.)?(
        (__operators__|image|linalg|math|nn|signal)\.[a-z]\w*
        |argmax|argmin|argsort|broadcast_to|cast|clip_by_norm|clip_by_value|concat|convert_to_tensor|einsum
        |expand_dims|eye|fill|gather|gather_nd|identity|norm|one_hot|ones|ones_like|pad|range|rank|realdiv
        |repeat|reshape|reverse|roll|sequence_mask|shape|size|slice|sort|split|squeeze|stack|stop_gradient
        |strided_slice|tensordot|tile|transpose|unstack|where|zeros|zeros_like
    )""",
    re.VERBOSE,
)


@keras.saving.register_keras_serializable(package="attn_export")
def hard_sigmoid(x: Tensor) -> Tensor:
    """Keras 3's function of this name has a slope of 1/6."""
    return tf.clip_by_value(0.2 * x + 0.5, 0, 1)


def _sliced(value: Any) -> Any:
    if isinstance(value, dict):
        return slice(value["start"], value["stop"], value["step"])
    return tuple(map(_sliced, value)) if isinstance(value, list | tuple) else value


def operator(name: str) -> Callable[..., Any]:
    if not _ARITHMETIC.fullmatch(name):
        raise ValueError(f"it calls tf.{name}, which is not among the arithmetic that a file may ask for")
    function: Any = reduce(getattr, name.split("."), tf)
    if name == "__operators__.getitem":
        return lambda x, slice_spec, var=None: x[_sliced(slice_spec)]
    return lambda first, name=None, **settings: function(first, **settings)
