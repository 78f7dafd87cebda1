"""Whisper: an encoder of spectrograms, and a decoder that attends to it. `speech/` makes it transcribe."""

from attn_export.quantize.weights import Span
from attn_export.sources.hub.architecture import (
    MLP,
    Attention,
    AudioEmbeddings,
    Decoder,
    Encoder,
    EncoderDecoder,
    LayerNorm,
    Residual,
    alike,
    denses,
)
from attn_export.sources.hub.checkpoint import Checkpoint, Family

OPTIONS = """
    activation_function apply_spec_augment classifier_proj_size d_model encoder_attention_heads
    encoder_ffn_dim encoder_layers init_std max_source_positions max_target_positions median_filter_width
    num_mel_bins scale_embedding use_weighted_layer_sum
"""
EPSILON = 1e-5


def _attention(
    name: str, heads: int, depth: int, window: Span | None = None, is_cross: bool = False
) -> Residual:
    projections = denses(*(f"{name}.{one}_proj" for one in ("q", "k", "v", "out")))
    attention = Attention(projections, heads, depth, window=window, is_cross=is_cross)
    return Residual(attention, LayerNorm(f"{name}_layer_norm", EPSILON))


def _mlp(checkpoint: Checkpoint) -> Residual:
    mlp = MLP(denses("fc1", "fc2"), checkpoint.activation("activation_function", "gelu"))
    return Residual(mlp, LayerNorm("final_layer_norm", EPSILON))


def _decoder(checkpoint: Checkpoint) -> Decoder:
    checkpoint.require(scale_embedding=False)
    count, width, heads, depth = checkpoint.sizes("decoder_layers", "d_model", "decoder_attention_heads")
    own = _attention("self_attn", heads, depth, Span())
    cross = _attention("encoder_attn", heads, depth, is_cross=True)
    return Decoder(
        width,
        checkpoint.size("max_target_positions"),
        "decoder.embed_tokens.weight",
        alike("decoder.layers", count, own, cross, _mlp(checkpoint)),
        LayerNorm("decoder.layer_norm", EPSILON),
        checkpoint.flag("tie_word_embeddings", True),
        head="proj_out.weight",
        positions="decoder.embed_positions.weight",
    )


def describe(checkpoint: Checkpoint) -> EncoderDecoder:
    count, width, heads, depth = checkpoint.sizes("encoder_layers", "d_model", "encoder_attention_heads")
    bins, tokens = checkpoint.size("num_mel_bins"), checkpoint.size("max_source_positions")
    encoder = Encoder(
        width,
        AudioEmbeddings(("encoder.conv1", "encoder.conv2"), "encoder.embed_positions.weight", bins, tokens),
        alike("encoder.layers", count, _attention("self_attn", heads, depth), _mlp(checkpoint)),
        LayerNorm("encoder.layer_norm", EPSILON),
    )
    return EncoderDecoder(encoder, lambda: _decoder(checkpoint))


FAMILY = Family(
    describe,
    ("WhisperModel", "WhisperForConditionalGeneration"),
    options=OPTIONS,
    tokenizer="WhisperTokenizer",
    renames={r"^model\.": ""},
    unused=r"decoder\.|proj_out\.",  # by the encoder alone
)
