"""The Keras self-attention layer that users build their models from."""

from typing import Any

import keras
from keras import ops

from attn_export.model import scores
from attn_export.model.attention import AttentionLayer
from attn_export.options import require_divisible


@keras.saving.register_keras_serializable(package="attn_export")
class SelfAttention(AttentionLayer):
    """Multi-head self-attention: [batch, seq, features] -> (output, attention_weights).

    `mask` is [batch, seq] with 1 for real tokens. Padded tokens are read as zeros, get no weight as
    keys, and have an output of zeros. `key_dim` and `value_dim` override the heads' default size.
    """

    def __init__(
        self,
        num_heads: int,
        d_model: int,
        causal: bool = False,
        key_dim: int | None = None,
        value_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        if key_dim is None:
            require_divisible(d_model, num_heads)
        depth = key_dim or d_model // num_heads
        super().__init__(num_heads, d_model, depth, value_dim or depth, **kwargs)
        self.causal, self.supports_masking = causal, True

    def call(self, x: Any, mask: Any = None) -> tuple[Any, Any]:  # type: ignore[override]
        keep = None if mask is None else ops.cast(mask, "float32")
        real = 1 if mask is None else ops.cast(mask, x.dtype)[..., None]
        x = x if mask is None else x * real
        # Not `Mask.causal`, which needs a static length.
        future = (
            (1 - ops.tri(ops.shape(x)[1], dtype="float32")) * scores.FUTURE_SCORE if self.causal else None
        )
        layout = scores.HeadLayout(self.num_heads, self.key_heads)
        output, weights = self.attend(x, x, layout, scores.Mask(keep, bias=future))
        return (output if mask is None else output * real), weights

    def compute_mask(self, inputs: Any, previous_mask: Any) -> list[Any]:
        return [previous_mask, None]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "d_model": self.d_model,
            "causal": self.causal,
            "key_dim": self.depth,
            "value_dim": self.value_depth,
        }
