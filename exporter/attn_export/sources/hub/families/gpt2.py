"""GPT-2: learned positions, LayerNorm, and kernels stored as [in, out]."""

from attn_export.quantize.weights import Span
from attn_export.sources.hub.architecture import MLP, Attention, Decoder, LayerNorm, Residual, alike, denses
from attn_export.sources.hub.checkpoint import Checkpoint, Family

OPTIONS = """
    activation_function attn_pdrop embd_pdrop is_decoder layer_norm_epsilon n_ctx n_embd n_head n_inner
    n_layer n_positions n_special predict_special_tokens reorder_and_upcast_attn resid_pdrop
    summary_activation summary_proj_to_labels summary_type summary_use_proj
"""


def describe(checkpoint: Checkpoint) -> Decoder:
    count, width, heads, depth = checkpoint.sizes("n_layer", "n_embd", "n_head")
    epsilon = checkpoint.number("layer_norm_epsilon", 1e-5)
    attention = Attention(
        denses("attn.c_attn", "attn.c_proj", is_transposed=True), heads, depth, window=Span()
    )
    activation = checkpoint.activation("activation_function", "gelu_new")
    mlp = MLP(
        denses("mlp.c_fc", "mlp.c_proj", is_transposed=True),
        activation,
        inner=checkpoint.size("n_inner", 4 * width),
    )
    return Decoder(
        width,
        checkpoint.size("n_positions"),
        "wte.weight",
        alike(
            "h",
            count,
            Residual(attention, LayerNorm("ln_1", epsilon)),
            Residual(mlp, LayerNorm("ln_2", epsilon)),
        ),
        LayerNorm("ln_f", epsilon),
        checkpoint.flag("tie_word_embeddings", True),
        positions="wpe.weight",
    )


FAMILY = Family(
    describe,
    ("GPT2LMHeadModel",),
    options=OPTIONS,
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    tokenizer="GPT2Tokenizer",
    renames={r"^transformer\.": ""},
    unused=r"h\.\d+\.attn\.(masked_)?bias$",  # the causal mask
)
