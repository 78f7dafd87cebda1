"""Opaque operations that hold a place while a converter works around them.

A converter never sees planned weights, so it cannot fold anything into them, copy them for each
length, or pick an operator that some runtime gets wrong.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from attn_export.lowering.dialect import Dialect
from attn_export.lowering.swap import walk
from attn_export.original import Original, Tensor
from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

STAND_IN = "XlaCustomCall"  # has a name and a static shape, and neither converter interprets it

Spelling = Callable[..., Any]  # (the format's graph builder, *inputs) -> output


class StandInDialect(Dialect):
    def __init__(self) -> None:
        self.spellings: list[Spelling] = []

    def stand_in(
        self, spell: Spelling, inputs: Sequence[Tensor], shape: Any, dtype: Any = tf.float32
    ) -> Tensor:
        self.spellings.append(spell)
        name = str(len(self.spellings) - 1)
        return xla.custom_call(list(inputs), target_name=name, backend_config="", dtype=dtype, shape=shape)

    def constant(self, site: str, values: Array) -> Tensor:
        return self.stand_in(lambda graph: graph.constant(values, site), [], values.shape, values.dtype)


def pack_nibbles(values: Array) -> Array:
    """Two 4-bit values a byte, the first in the low half, as both formats want."""
    flat = values.astype(np.uint8).ravel() & 15
    pairs = np.pad(flat, (0, len(flat) % 2)).reshape(-1, 2)
    return pairs[:, 0] | pairs[:, 1] << 4


def unconvertible(original: Original, function: Any, operations: Collection[str], reason: str) -> AttnError:
    """An error that names the layers in which these TensorFlow operations were traced."""
    definition = function.get_concrete_function().graph.as_graph_def()
    nodes = [*definition.node, *(node for inner in definition.library.function for node in inner.node_def)]
    names = {layer.name for layer in walk(original.root).values()}
    culprits = set()
    for node in nodes:
        if node.op in operations:
            # TensorFlow makes scopes unique with a suffix such as _1.
            scopes = [
                name for scope in node.name.split("/")[:-1] for name in (re.sub(r"_\d+$", "", scope), scope)
            ]
            culprits.add(next((name for name in reversed(scopes) if name in names), original.root.name))
    where = f"layer {', '.join(map(repr, sorted(culprits)))}" if culprits else "the model"
    return AttnError(
        f"{where} uses {', '.join(sorted(operations))}, which {reason}. "
        "Replace that layer, or move its work outside the model."
    )
