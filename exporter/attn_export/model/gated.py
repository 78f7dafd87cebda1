"""The activation of a gated MLP, such as SwiGLU or GeGLU."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from attn_export.model.original import Tensor


@dataclass(frozen=True)
class Gated:
    """For a Dense layer that makes the gate and the value side by side, so its input is quantized once."""

    activation: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, activation: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        gate, value = tf.split(x, 2, -1)
        return (activation or self.activation)(gate) * value
