"""The Llama layout: rotary positions, grouped-query attention, RMSNorm and a gated MLP."""

from collections.abc import Collection
from typing import Any

import keras

from attn_export.quantize.weights import Linear
from attn_export.sources.hub.blocks import activation, filled
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.decoders.blocks import BlockWeights, Decoder, Sizes, table
from attn_export.sources.hub.decoders.rotary import frequencies_of
from attn_export.sources.hub.settings.config import require_known_options
from attn_runtime.errors import AttnError

_OPTIONS = """
    head_dim is_decoder is_llama_config num_key_value_heads pretraining_tp rms_norm_eps rope_parameters
    rope_scaling rope_theta transformers.js_config unsloth_fixed unsloth_version
"""
_QKV, _OUT = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
_UP, _DOWN = ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"


def describe(checkpoint: Checkpoint) -> Decoder:
    _require_known(checkpoint, "attention_bias", "mlp_bias")
    attention, mlp = (bool(checkpoint.config.get(key)) for key in ("attention_bias", "mlp_bias"))
    return _layout(checkpoint, "LlamaForCausalLM", (*_QKV, _OUT) * attention + (*_UP, _DOWN) * mlp)


def describe_mistral(checkpoint: Checkpoint) -> Decoder:
    """Within its sliding window, it is Llama. So the window limits the context."""
    _require_known(checkpoint, "sliding_window")
    has_window = checkpoint.config.get("sliding_window", True) is not None
    window = checkpoint.size("sliding_window", 4096) if has_window else None
    return _layout(checkpoint, "MistralForCausalLM", (), window)


def describe_qwen2(checkpoint: Checkpoint) -> Decoder:
    _require_known(
        checkpoint,
        "max_window_layers",
        "sliding_window",
        layer_types=["full_attention"] * checkpoint.size("num_hidden_layers"),
        use_mrope=False,
        use_sliding_window=False,
    )
    return _layout(checkpoint, "Qwen2ForCausalLM", _QKV)


def _require_known(checkpoint: Checkpoint, *more: str, **one_value: Any) -> None:
    own = [*_OPTIONS.split(), *more]
    require_known_options(checkpoint, own, partial_rotary_factor=1, rope_interleaved=False, **one_value)


def _sizes(checkpoint: Checkpoint, window: int | None) -> Sizes:
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
    blocks, width, heads, positions = map(checkpoint.size, keys)
    key_heads = checkpoint.size("num_key_value_heads", heads)
    if heads % key_heads:
        raise AttnError(
            f"{checkpoint.name}: config.json has num_key_value_heads = {key_heads}; expected a number that "
            f"divides its {heads} heads."
        )
    depth = checkpoint.size("head_dim", width // heads)
    return Sizes(blocks, width, heads, key_heads, depth, min(positions, window or positions))


def _layout(
    checkpoint: Checkpoint, architecture: str, biased: Collection[str], window: int | None = None
) -> Decoder:
    sizes, inner = _sizes(checkpoint, window), checkpoint.size("intermediate_size")
    width, queries, keys = sizes.width, sizes.heads * sizes.depth, sizes.key_heads * sizes.depth
    epsilon = checkpoint.number("rms_norm_eps", checkpoint.config.get("rms_norm_eps", 1e-6))

    def norm(prefix: str, name: str) -> Any:
        scale = checkpoint.tensors.get(f"{prefix}.weight", width)
        return filled(keras.layers.RMSNormalization(epsilon=epsilon, name=name), (1, 1, width), scale)

    def block(index: int) -> BlockWeights:
        prefix, get = f"layers.{index}.", checkpoint.tensors.get

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            bias = get(f"{prefix}{name}.bias", outputs) if name in biased else None
            return Linear.of(get(f"{prefix}{name}.weight", outputs, inputs).T, bias)

        return BlockWeights(
            (norm(f"{prefix}input_layernorm", "norm1"), norm(f"{prefix}post_attention_layernorm", "norm2")),
            Linear.joined([linear(name, width, queries if name == _QKV[0] else keys) for name in _QKV]),
            linear(_OUT, queries, width),
            Linear.joined([linear(name, width, inner) for name in _UP]),
            linear(_DOWN, inner, width),
        )

    return Decoder(
        architecture,
        sizes,
        activation(checkpoint, checkpoint.config.get("hidden_act", "silu")),
        lambda: table(checkpoint, "embed_tokens.weight", width, is_tied_by_default=False),
        block,
        lambda: norm("norm", "final_norm"),
        buffers=r".*\brotary_emb\.inv_freq$",
        is_gated=True,
        frequencies=frequencies_of(checkpoint, sizes.depth),
    )
