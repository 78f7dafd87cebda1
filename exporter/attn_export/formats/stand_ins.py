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
from attn_export.quantize import spill
from attn_export.quantize.plan import Stored
from attn_export.sites.dialect import Dialect
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError

# Operations that neither converter interprets, and the attribute of each that holds a name. The first has a
# static shape; the second is for a free length.
STAND_INS = {"XlaCustomCall": "target_name", "PyFuncStateless": "token"}

Emitter = Callable[..., Any]  # (the format's graph builder, *inputs) -> output


class StandInDialect(Dialect):
    int4_zero = 0  # what the format stores for it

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

    def look_up(self, ids: Tensor, table: Stored) -> Tensor:
        """An int4 table is a product's weights too, so its rows are decoded from those very bytes."""
        if not table.group:
            return super().look_up(ids, table)

        def decoded(site: str, codes: Array, values: Array, least: int = 0) -> Tensor:
            rows = tf.cast(tf.gather(self.constant(site, codes), ids), tf.int32)
            return tf.gather(values, rows - least if least else rows)

        packed, scales = packed_columns(table, self.int4_zero), group_scales(table).view(np.int16)
        every_byte, low, high = np.arange(256), int(scales.min()), int(scales.max())
        nibbles = (np.stack([every_byte, every_byte >> 4], 1) + 8 - self.int4_zero) % 16 - 8
        steps = np.arange(low, high + 1, dtype=np.int16).view(np.float16)[:, None]
        integers = tf.reshape(
            decoded(table.site, packed, nibbles.astype(np.float32)), [-1, len(scales.T), table.group]
        )
        own = tf.reshape(decoded("", scales, steps.astype(np.float32), low), [-1, len(scales.T), 1])
        return reshaped(integers * own, [*ids.shape, len(table.values)])


def group_scales(weights: Stored) -> Array:
    """[columns, groups]"""
    return np.ascontiguousarray(np.transpose(np.asarray(weights.scales)), np.float16)


def packed_columns(weights: Stored, zero: int) -> Array:
    """[columns, groups, group / 2]"""
    packed = pack_nibbles(weights.values.T + np.int8(zero) if zero else weights.values.T)
    spill.release()
    return packed.reshape(weights.values.shape[1], len(np.asarray(weights.scales)), -1)


def pack_nibbles(values: Array) -> Array:
    """Two 4-bit values a byte, the first in the low half, as both formats want."""
    flat = values.astype(np.int8, copy=False).ravel().view(np.uint8)
    pairs = (np.pad(flat, (0, 1)) if len(flat) % 2 else flat).reshape(-1, 2)
    return pairs[:, 0] & 15 | pairs[:, 1] << 4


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
