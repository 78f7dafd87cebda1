"""Layer and RMS norms. As basic operations they are faster, exact on constant tokens, and absorb a gain."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np

from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording
from attn_export.quantize.plan import Norm, Plan
from attn_export.quantize.statistics import Moments
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Site


@dataclass(frozen=True)
class NormSite(Site):
    width: int
    is_observed: ClassVar[bool] = False

    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | None:
        if type(layer).call not in (keras.layers.LayerNormalization.call, keras.layers.RMSNormalization.call):
            return None
        shape = recording.uses[path][0].first_input.shape
        is_last = layer.axis in ([-1], [len(shape) - 1])
        return cls(path, layer, shape[-1]) if is_last and not getattr(layer, "rms_scaling", False) else None

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        layer, ones = self.layer, np.ones(self.width, np.float32)
        if isinstance(layer, keras.layers.RMSNormalization):
            return Plan(norms={self.path: Norm(np.asarray(layer.scale), 0 * ones, centres=False)})
        gamma = ones if layer.gamma is None else np.asarray(layer.gamma)
        return Plan(
            norms={self.path: Norm(gamma, 0 * ones if layer.beta is None else np.asarray(layer.beta))}
        )

    def run(self, plan: Plan, dialect: Dialect, inputs: Tensor) -> Tensor:
        return dialect.normalize(inputs, plan.norms[self.path], self.layer.epsilon)
