"""Embedding tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording
from attn_export.quantize.plan import Plan, Stored
from attn_export.quantize.statistics import Moments
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Site, objection


@dataclass(frozen=True)
class TableSite(Site):
    is_observed: ClassVar[bool] = False

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        if not isinstance(layer, keras.layers.Embedding):
            return None
        if len(recording.readers_of(layer.weights[0])) > 1:  # it would be in the file twice
            return "another layer reads its table too"
        return objection(layer, keras.layers.Embedding) or cls(path, layer)

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        return Plan(tables={self.path: Stored(self.path, np.asarray(self.layer.embeddings).T)})

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        return dialect.look_up(tf.cast(inputs, tf.int32), plan.tables[self.path])
