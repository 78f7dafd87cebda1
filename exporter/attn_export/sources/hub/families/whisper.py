"""Whisper's audio encoder."""

from typing import Any

import keras
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.model.self_attention import fill_dense
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.blocks import BlockNames, Family, Stack, Stem
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.heads import hidden_states
from attn_runtime.bundle.signature import BATCH, Role, TensorSpec
from attn_runtime.bundle.task import Audio

_NAMES = BlockNames(
    "encoder.layers.{}.",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
    ("self_attn_layer_norm", "final_layer_norm"),
    ("fc1", "fc2"),
    pre_norm=True,
)


def _convolution(checkpoint: Checkpoint, name: str, channels: int, width: int) -> Any:
    """A convolution of three taps, as a Dense layer over `_windows`, so that it computes in int8 too."""
    kernel = checkpoint.tensors.get(f"encoder.{name}.weight", width, channels, 3).transpose(2, 1, 0)
    linear = Linear.of(kernel, checkpoint.tensors.get(f"encoder.{name}.bias", width), input_axes=2)
    return fill_dense(keras.layers.Dense(width, "gelu", name=name), linear)


def _windows(x: Tensor, stride: int) -> Tensor:
    padded = tf.pad(x, [(0, 0), (1, 1), (0, 0)])
    return tf.concat([padded[:, tap : tap + x.shape[1] : stride] for tap in range(3)], -1)


def _stem(checkpoint: Checkpoint, width: int, tokens: int) -> Stem:
    bins = checkpoint.size("num_mel_bins")
    first, second = (
        _convolution(checkpoint, "conv1", bins, width),
        _convolution(checkpoint, "conv2", width, width),
    )
    positions = checkpoint.tensors.get("encoder.embed_positions.weight", tokens, width)

    def run(given: Tensors) -> Tensor:
        frames = tf.transpose(given["input_features"], [0, 2, 1])
        return second(_windows(first(_windows(frames, 1)), 2)) + positions

    stated = checkpoint.settings("processor_config.json").get("feature_extractor")
    stated = stated or checkpoint.settings("preprocessor_config.json")
    steps: dict[str, Any] = {
        "input": f"Whisper's log-mel spectrogram of mono audio, float32 [batch, {bins}, {2 * tokens}]"
    }
    # Numbers only: a string may be a path of the computer that saved the checkpoint.
    steps |= {key: value for key, value in stated.items() if isinstance(value, int | float)}
    return Stem(
        (TensorSpec("input_features", "float32", (BATCH, bins, 2 * tokens), role=Role.SPECTROGRAM),),
        [first, second],
        run,
        preprocessor=Audio(steps),
    )


def describe(checkpoint: Checkpoint) -> Family:
    keys = ("encoder_layers", "encoder_attention_heads", "d_model", "max_source_positions")
    count, heads, width, tokens = map(checkpoint.size, keys)
    stack = Stack((_NAMES,), count, heads, width, checkpoint.config.get("activation_function", "gelu"), 1e-5)
    return Family(
        "Whisper",
        ("ConditionalGeneration",),
        stack,
        lambda: _stem(checkpoint, width, tokens),
        lambda: hidden_states(tokens, width),
        "encoder.layer_norm",
    )
