"""While a model is traced for a converter, put each decomposition's result in place of its operator's.

The operator itself stays in the graph, unread, and the converter drops it. Nothing changes when the model
runs eagerly, so the original that judges the file is still the user's own.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from attn_export.decompositions import (
    categories,
    elementwise,
    fourier,
    high_rank,
    resize,
    selections,
    windows,
)
from attn_export.model.original import Tensor
from attn_export.model.patches import replaced
from attn_export.model.tf_private import replacing_outputs

# An operation -> its only output, decomposed; or None to leave this one as it is.
DECOMPOSITIONS: dict[str, Callable[[Any], Tensor | None]] = {
    **categories.DECOMPOSITIONS,
    **elementwise.DECOMPOSITIONS,
    **high_rank.DECOMPOSITIONS,
    **resize.DECOMPOSITIONS,
    **selections.DECOMPOSITIONS,
    **fourier.DECOMPOSITIONS,
    **windows.DECOMPOSITIONS,
}


@contextmanager
def decomposed(root: Any, native: Collection[str]) -> Iterator[None]:
    """`native` names the operators that the format has, and that need no decomposition."""
    if tf.executing_eagerly():
        yield
        return

    def decompose(operation: Any) -> list[Tensor] | None:
        if operation.type in native or operation.type not in DECOMPOSITIONS:
            return None
        result = DECOMPOSITIONS[operation.type](operation)
        if result is None:
            return None
        result.set_shape(operation.outputs[0].shape)
        return [result]

    with replacing_outputs(decompose), replaced(categories.lookups(root)):
        yield
