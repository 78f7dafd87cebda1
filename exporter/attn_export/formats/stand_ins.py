"""Opaque operations that hold a place while a converter works around them.

A converter never sees planned weights, so it cannot fold anything into them, copy them for each
length, or pick an operator that some runtime gets wrong.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Original, Tensor
from attn_export.model.scores import reshaped
from attn_export.model.tf_private import custom_call
from attn_export.model.tracing import LayerError, record
from attn_export.sites.dialect import Dialect
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError

# Operations that neither converter interprets, and the attribute of each that holds a name. The first has a
# static shape; the second is for a free length.
STAND_INS = {"XlaCustomCall": "target_name", "PyFuncStateless": "token"}

Emitter = Callable[..., Any]  # (the format's graph builder, *inputs) -> output


class StandInDialect(Dialect):
    def __init__(self) -> None:
        self.emitters: list[Emitter] = []
        self.shapes: list[list[int | None]] = []

    def stand_in(
        self, emit: Emitter, inputs: Sequence[Tensor], shape: Any, dtype: Any = tf.float32
    ) -> Tensor:
        self.emitters.append(emit)
        name = str(len(self.emitters) - 1)
        self.shapes.append(tf.TensorShape(shape).as_list())
        if None in self.shapes[-1]:
            return self.with_shape(
                tf.raw_ops.PyFuncStateless(input=inputs, token=name, Tout=[dtype])[0], shape
            )
        return custom_call(name, inputs, shape, dtype)

    def with_shape(self, x: Tensor, shape: Any) -> Tensor:
        return reshaped(x, shape)

    def constant(self, site: str, values: Array) -> Tensor:
        return self.stand_in(lambda graph: graph.constant(values, site), [], values.shape, values.dtype)


def pack_nibbles(values: Array) -> Array:
    """Two 4-bit values a byte, the first in the low half, as both formats want."""
    flat = values.astype(np.uint8).ravel() & 15
    pairs = np.pad(flat, (0, len(flat) % 2)).reshape(-1, 2)
    return pairs[:, 0] | pairs[:, 1] << 4


def unconvertible(original: Original, operations: Collection[str], reason: str) -> AttnError:
    """An error that names the layers in which these TensorFlow operations were traced."""
    # A converter leaves a Placeholder for a table that it could not read. The table's reader is the cause.
    operations = set(operations) - {"Placeholder"} or operations
    recording = record(original.root, original.forward, original.signature)
    culprits = recording.layers_using(operations)
    where = ", ".join(
        f"{path!r}, outside its layers," if recording.layers[path] is original.root else f"layer {path!r}"
        for path in culprits
    )
    return (LayerError if culprits else AttnError)(
        f"{where or 'the model'} uses {', '.join(sorted(operations))}, which {reason}. "
        "Replace that step, or move its work outside the model."
    )


def traced_lengths(signature: Signature) -> tuple[Any, ...]:
    """One trace for each static graph, but a free length is left open, and one trace serves all its sizes."""
    return tuple(product(*((None,) if axis.is_free else axis.lengths for axis in signature.axes)))
