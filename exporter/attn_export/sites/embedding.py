"""Embedding tables, and those that also make a language model's logits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import keras
import tensorflow as tf

from attn_export.model.keras_private import get_keras_mask, set_keras_mask
from attn_export.model.original import Tensor, array_of
from attn_export.model.tracing import Recording, Use
from attn_export.quantize.plan import Plan, Projection, Stored
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Observer, Read, Site, real_rows, reason_to_skip


@dataclass(frozen=True)
class TableSite(Site):
    is_observed: ClassVar[bool] = False

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        if not isinstance(layer, keras.layers.Embedding):
            return None
        if len(recording.readers_of(layer.weights[0])) > 1:  # it would be in the file twice
            return "another layer reads its table too"
        if not isinstance(layer, keras.layers.ReversibleEmbedding):
            return reason_to_skip(layer, keras.layers.Embedding) or cls(path, layer)
        is_reversed = any(map(_is_reversed, recording.uses[path]))
        kind = ReversibleSite if is_reversed else cls
        return reason_to_skip(layer, keras.layers.ReversibleEmbedding) or kind(path, layer)

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        return Plan(tables={self.path: Stored(self.path, array_of(self.layer.embeddings).T)})

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor, reverse: bool = False) -> Tensor:
        ids, tied = tf.cast(inputs, tf.int32), plan.projections.get(self.path)
        rows = (
            dialect.look_up_tied(ids, tied, self.layer.output_dim)
            if tied
            else dialect.look_up(ids, plan.tables[self.path])
        )
        if self.layer.mask_zero:  # a reversible table sets the mask itself
            set_keras_mask(rows, tf.not_equal(ids, 0))
        return rows

    def masks_tokens(self, use: Use) -> bool | None:
        return True if self.layer.mask_zero else None


def _is_reversed(use: Use) -> bool:
    return bool(use.kwargs.get("reverse") or any(use.args[1:]))


@dataclass(frozen=True)
class ReversibleSite(TableSite):
    """Called with `reverse=True`, it projects onto the vocabulary. Tied weights are stored once."""

    is_observed: ClassVar[bool] = True

    @property
    def names(self) -> tuple[str, ...]:
        return (self.path,) if self.layer.tie_weights else (self.path, f"{self.path}/reverse")

    def reads(self, use: Use) -> Iterator[Read]:
        if _is_reversed(use):
            yield Read(
                self.names[-1], use.first_input, math.prod(use.first_input.shape) * self.layer.input_dim
            )

    def observe(self, observer: Observer, inputs: Tensor, reverse: bool = False) -> None:
        if reverse:
            observer.add(self.names[-1], real_rows(inputs, get_keras_mask(inputs), observer.mask))

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        name, is_tied = self.names[-1], self.layer.tie_weights
        kernel = array_of(self.layer.embeddings).T if is_tied else array_of(self.layer.reverse_embeddings)
        head = replace(Projection.of(name, Linear.of(kernel, None), seen), is_table=is_tied)
        return Plan({name: head}, tables={} if is_tied else super().draft(seen).tables)

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor, reverse: bool = False) -> Tensor:
        if not reverse:
            return super().run(plan, dialect, inputs)
        logits, cap = dialect.project(inputs, plan.projections[self.names[-1]]), self.layer.logit_soft_cap
        return logits if cap is None else tf.tanh(logits / cap) * cap
