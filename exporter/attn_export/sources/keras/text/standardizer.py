"""Read what a function does to a string from its trace, as steps that the runtime can repeat."""

import re
import string
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, keras_message
from attn_export.sources.keras.text.regex import Untranslatable, pattern_for_python, rewrite_for_python
from attn_runtime.errors import AttnError

Step = dict[str, Any]
_LOWER: Step = {"kind": "lower", "unicode": False}
_NO_PUNCTUATION: Step = {
    "kind": "replace",
    "pattern": f"[{re.escape(string.punctuation)}]",
    "by": "",
    "all": True,
}
_STOCK = {
    None: [],
    "lower": [_LOWER],
    "strip_punctuation": [_NO_PUNCTUATION],
    "lower_and_strip_punctuation": [_LOWER, _NO_PUNCTUATION],
}
_SAME_TEXT = ("ExpandDims", "Identity", "Reshape", "Squeeze")


def unsupported_text_step(what: str, why: str) -> AttnError:
    return AttnError(
        f"{what} cannot be carried to a device without TensorFlow: {why}. A standardiser may use "
        "lower, upper, strip, join and regex_replace of tf.strings. "
        "Otherwise export the part of the model that takes ids."
    )


def steps_of(standardize: str | Callable[[Tensor], Tensor] | None) -> list[Step]:
    if not callable(standardize):
        return _STOCK[standardize]
    what = f"the standardiser {getattr(standardize, '__name__', type(standardize).__name__)!r}"
    try:
        traced = tf.function(lambda text: standardize(text), autograph=False)
        graph = traced.get_concrete_function(tf.TensorSpec([None], tf.string)).graph
    except Exception as error:  # users' code may raise anything
        raise unsupported_text_step(what, f"tracing it failed ({keras_message(error)})") from error
    return steps_between(graph.inputs[0], graph.outputs[0], what)


def steps_between(source: Tensor, result: Tensor, what: str) -> list[Step]:
    steps: list[Step] = []
    while result is not source:
        if result.op.type in _SAME_TEXT:
            result = result.op.inputs[0]
            continue
        try:
            result, step = _step(result.op)
        except Untranslatable as part:
            raise unsupported_text_step(what, f"it uses {part}") from None
        steps.insert(0, step)
    return steps


def _constant(tensor: Tensor) -> str | None:
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return None if value is None else str(np.asarray(value, object).item(), "utf-8")


def _step(operation: Any) -> tuple[Tensor, Step]:
    """The text that an operation reads, and what it does to it."""
    kind, inputs = operation.type, list(operation.inputs)
    if kind in ("StringLower", "StringUpper"):
        return inputs[0], {"kind": kind[6:].lower(), "unicode": bool(operation.get_attr("encoding"))}
    if kind == "StringStrip":
        return inputs[0], {"kind": "strip"}
    if kind == "StaticRegexReplace":
        pattern, rewrite = (operation.get_attr(name).decode() for name in ("pattern", "rewrite"))
        settings = {"pattern": pattern_for_python(pattern), "by": rewrite_for_python(rewrite)}
        return inputs[0], {"kind": "replace", **settings, "all": operation.get_attr("replace_global")}
    if kind in ("StringJoin", "Add", "AddV2") and (parts := list(map(_constant, inputs))).count(None) == 1:
        separator = operation.get_attr("separator").decode() if kind == "StringJoin" else ""
        at = parts.index(None)
        before, after = (
            separator.join(part or "" for part in side) for side in (parts[: at + 1], parts[at:])
        )
        return inputs[at], {"kind": "wrap", "before": before, "after": after}
    raise Untranslatable(kind)
