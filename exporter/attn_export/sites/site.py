"""What every kind of site has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.gated import Gated
from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording, Use
from attn_export.quantize import spill
from attn_export.quantize.plan import Plan, Stored
from attn_export.quantize.statistics import MIN_TOKENS, Moments, RunningMoments
from attn_export.sites.dialect import Dialect
from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

MIN_WEIGHTS = 1024  # below this, int8 saves neither time nor room worth its error


def real_rows(x: Tensor, *masks: Tensor | None) -> Array:
    """[..., channels] -> [tokens, channels], without the padding of the first mask that fits."""
    array = np.asarray(x)
    fitting = [mask for mask in masks if mask is not None and tuple(mask.shape) == array.shape[:-1]]
    return array[np.asarray(fitting[0]) != 0] if fitting else array.reshape(-1, array.shape[-1])


@dataclass(frozen=True)
class Observer:
    """Gathers what sites report of their inputs. Copies with another `mask` add to the same statistics."""

    random: np.random.Generator
    mask: Array | None = None  # the model's own, for one batch
    _running: dict[str, RunningMoments] = field(default_factory=dict)

    def add(self, name: str, tokens: Array, gradients: Array | None = None) -> None:
        if not np.isfinite(np.vdot(tokens, tokens)):
            raise AttnError(f"the calibration data gives NaN or infinity at {name}. Check the data's scale.")
        if name not in self._running:
            self._running[name] = RunningMoments(tokens.shape[1])
        self._running[name].add(tokens, gradients)
        spill.release()

    def finish(self) -> dict[str, Moments]:
        enough = [name for name, running in self._running.items() if running.tokens >= MIN_TOKENS]
        return {name: self._running.pop(name).moments() for name in enough}


@dataclass(frozen=True)
class Read:
    """One use of a projection in the traced graph."""

    name: str
    tensor: Tensor
    multiply_adds: int
    is_direct: bool = True  # False if the projection reads something computed from the tensor
    is_one_token: bool = False  # of each row
    is_ordered: bool = True  # False for pixels, which have no past and future


@dataclass(frozen=True)
class Site(ABC):
    path: str
    layer: Any
    is_observed: ClassVar[bool] = True  # its plan depends on calibration data

    @classmethod
    @abstractmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        """The layer as a site; or why it cannot be one; or None if it is not of this kind at all."""

    @property
    def names(self) -> tuple[str, ...]:
        """Its projections or its table, as the recipe, the manifest and the report call them."""
        return (self.path,)

    def masks_tokens(self, use: Use) -> bool | None:
        """For a layer that mixes tokens, whether it keeps some from others."""
        return None

    def reads(self, use: Use) -> Iterable[Read]:
        return ()

    def observe(self, observer: Observer, *args: Any, **kwargs: Any) -> None:  # noqa: B027
        """Report on one call's inputs."""

    @abstractmethod
    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        """Its part of the plan, with the layer's own weights."""

    @abstractmethod
    def run(self, plan: Plan, dialect: Dialect, *args: Any, **kwargs: Any) -> Any:
        """What it does in place of the layer's `call`."""

    def output(self, plan: Plan, *args: Any, **kwargs: Any) -> Tensor:
        """The first result of a simulated call."""
        return keras.tree.flatten(self.run(plan, Dialect(), *args, **kwargs))[0]


def reason_to_skip(layer: Any, stock: type[Any]) -> str | None:
    """Why a layer with one large weight is left as it is, if it is."""
    if type(layer).call is not stock.call:
        return "its class has a `call` of its own"
    is_small = max(math.prod(weight.shape) for weight in layer.weights) < MIN_WEIGHTS
    return f"it has under {MIN_WEIGHTS:,} weights" if is_small else None


def _is_tanh_gelu(activation: Any) -> bool:
    """keras-hub and our checkpoints each have a function of their own for it."""
    if getattr(activation, "__module__", "").startswith("keras.src.activations"):
        return False
    x = np.sinh(np.linspace(-12, 12, 97, dtype=np.float32))  # far out too, where a clipped form differs
    with tf.init_scope(), suppress(Exception):  # a user's function may want other shapes
        return bool(np.allclose(activation(tf.constant(x)), tf.nn.gelu(x, approximate=True), atol=1e-6))
    return False


def activate(layer: Any, dialect: Dialect, x: Tensor, weights: Stored) -> Tensor:
    if isinstance(layer.activation, Gated):
        return layer.activation(x, lambda gate: activate(layer.activation, dialect, gate, weights))
    exact = weights.scales is None  # next to integer weights, the two forms' difference is lost
    is_tanh = _is_tanh_gelu(layer.activation)
    return (
        dialect.gelu(x, is_tanh, exact)
        if is_tanh or layer.activation is keras.activations.gelu
        else layer.activation(x)
    )
