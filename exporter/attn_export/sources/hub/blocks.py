"""The parts that every encoder family shares, as Keras layers filled from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np

from attn_export.model.original import Tensor, Tensors
from attn_export.model.self_attention import SelfAttention, fill_dense
from attn_export.options import require_divisible
from attn_export.quantize.weights import Attention
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import TensorSpec
from attn_runtime.bundle.task import Preprocessor, Task

_TANH_GELU = partial(keras.activations.gelu, approximate=True)
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"} | dict.fromkeys(
    ("gelu_new", "gelu_pytorch_tanh"), _TANH_GELU
)

Masking = Callable[[Tensor], Tensor]  # [batch, seq] with 1 for real tokens -> what each attention layer gets


@dataclass(frozen=True)
class BlockNames:
    """Where a family keeps a block's tensors, below `prefix` with the block's number filled in."""

    prefix: str
    attention: tuple[str, str, str, str]  # Q, K, V, output
    norms: tuple[str, str]
    feed_forward: tuple[str, str]
    pre_norm: bool
    scales: tuple[str, str] | None = None  # LayerScale on the two residual branches


@dataclass(frozen=True)
class Stack:
    """A family's blocks, not yet read."""

    spellings: tuple[BlockNames, ...]  # releases of transformers differ
    count: int
    heads: int
    width: int
    activation: str
    epsilon: float
    own_attention: Callable[[Attention, str], Any] | None = None  # makes the layer, if it is not standard

    def names_in(self, checkpoint: Checkpoint) -> BlockNames:
        present = (
            one
            for one in self.spellings
            if f"{one.prefix.format(0)}{one.attention[0]}.weight" in checkpoint.tensors
        )
        return next(present, self.spellings[0])

    def attention(self, checkpoint: Checkpoint, index: int) -> Attention:
        require_divisible(self.width, self.heads)
        names = self.names_in(checkpoint)
        prefix = names.prefix.format(index)
        linears = (
            checkpoint.tensors.torch_linear(prefix + name, self.width, self.width) for name in names.attention
        )
        return Attention(self.heads, *linears)


@dataclass(frozen=True)
class Stem:
    """From the model's inputs to the first block's."""

    inputs: tuple[TensorSpec, ...]
    layers: list[Any]
    run: Callable[[Tensors], Tensor]
    max_length: int = 0  # 0 if the shape is fixed
    preprocessor: Preprocessor = field(default_factory=Preprocessor)


@dataclass(frozen=True)
class Head:
    """From the last block's output, and the mask, to the model's outputs."""

    outputs: tuple[TensorSpec, ...]
    layers: list[Any]
    run: Callable[[Tensor, Tensor | None], Tensors]
    task: Task = field(default_factory=Task)
    first_token_only: bool = False


@dataclass(frozen=True)
class Family:
    """The parts are made on demand, as that reads the weights."""

    class_prefix: str  # of its classes in transformers
    heads: tuple[str, ...]  # what may follow "For" in their names
    stack: Stack
    stem: Callable[[], Stem]
    head: Callable[[], Head]
    final_norm: str | None = None
    masking: Callable[[], Masking] = lambda: lambda keep: keep


def filled(layer: Any, shape: tuple[Any, ...], *weights: Array) -> Any:
    layer.build(shape)
    layer.set_weights(list(weights))
    return layer


def dense(
    checkpoint: Checkpoint,
    prefix: str,
    name: str,
    inputs: int,
    activation: Any = None,
    outputs: int | None = None,
) -> Any:
    linear = checkpoint.tensors.torch_linear(prefix, inputs, outputs)
    return fill_dense(keras.layers.Dense(linear.outputs, activation, name=name), linear)


def norm(checkpoint: Checkpoint, prefix: str, name: str, stack: Stack) -> Any:
    weights = (checkpoint.tensors.get(f"{prefix}.{leaf}", stack.width) for leaf in ("weight", "bias"))
    return filled(
        keras.layers.LayerNormalization(epsilon=stack.epsilon, name=name), (None, None, stack.width), *weights
    )


def activation(checkpoint: Checkpoint, name: str) -> Any:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise checkpoint.unsupported(f"the activation {name!r}", f"{', '.join(_ACTIVATIONS)} are")
    return _ACTIVATIONS[name]


class EncoderAttention(SelfAttention):
    clears_padding = False  # padded tokens come from the vocabulary, so they are harmless as they are


class Block(keras.layers.Layer):
    def __init__(
        self, checkpoint: Checkpoint, stack: Stack, index: int, first_token_only: bool = False
    ) -> None:
        super().__init__(name=f"block{index}")
        names, weights = stack.names_in(checkpoint), stack.attention(checkpoint, index)
        prefix = names.prefix.format(index)
        self.pre_norm, self.first_token_only = names.pre_norm, first_token_only
        self.attention = (
            stack.own_attention(weights, "attention")
            if stack.own_attention
            else EncoderAttention.from_weights(weights, name="attention")
        )
        self.attention.first_query_only = first_token_only
        self.norm1, self.norm2 = (
            norm(checkpoint, prefix + name, f"norm{number}", stack)
            for number, name in enumerate(names.norms, 1)
        )
        up, down = (prefix + name for name in names.feed_forward)
        self.up = dense(checkpoint, up, "up", stack.width, activation(checkpoint, stack.activation))
        self.down = dense(checkpoint, down, "down", self.up.units, outputs=stack.width)
        self.scales = np.array(
            [checkpoint.tensors.get(prefix + name, stack.width) for name in names.scales or ()]
        )
        self.built = True

    def attention_input(self, x: Tensor) -> Tensor:
        return self.norm1(x) if self.pre_norm else x

    def call(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        attended, _ = self.attention(self.attention_input(x), mask=keep)
        if self.first_token_only:
            x, attended = x[:, :1], attended[:, :1]
        x += attended * self.scales[0] if len(self.scales) else attended
        x = x if self.pre_norm else self.norm1(x)
        fed = self.down(self.up(self.norm2(x) if self.pre_norm else x))
        x += fed * self.scales[1] if len(self.scales) else fed
        return x if self.pre_norm else self.norm2(x)


class Parts(keras.layers.Layer):
    """Holds a model's layers, so that they can be found and named."""

    def __init__(self, layers: list[Any], name: str = "encoder") -> None:
        super().__init__(name=name)
        self.parts = layers
