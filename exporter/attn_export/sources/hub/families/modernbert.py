"""ModernBERT: norms before each branch, rotary positions, a gated MLP, and mostly local attention."""

from attn_export.quantize.weights import Span
from attn_export.sources.hub.architecture import (
    MLP,
    Attention,
    Block,
    Classifier,
    Dense,
    Encoder,
    LayerNorm,
    Residual,
    TokenEmbeddings,
    denses,
)
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import bert
from attn_export.sources.hub.settings.config import FULL, SLIDING, layer_types
from attn_export.sources.hub.settings.rotary import frequencies_of

OPTIONS = """
    attention_bias classifier_activation classifier_bias classifier_pooling deterministic_flash_attn
    global_attn_every_n_layers global_rope_theta hidden_activation initializer_cutoff_factor layer_types
    local_attention local_rope_theta mlp_bias norm_bias norm_eps reference_compile repad_logits_with_grad
    rope_parameters rope_scaling sparse_pred_ignore_index sparse_prediction
"""


def describe(checkpoint: Checkpoint) -> Encoder:
    count, width, heads, depth = checkpoint.sizes()
    epsilon, every = checkpoint.number("norm_eps", 1e-5), checkpoint.size("global_attn_every_n_layers", 3)
    reach = checkpoint.size("local_attention", 128) // 2
    windows = {FULL: None, SLIDING: Span(reach, reach)}
    frequencies = {
        FULL: frequencies_of(checkpoint, depth, "global_rope_theta", 160_000, FULL),
        SLIDING: frequencies_of(checkpoint, depth, "local_rope_theta", 10_000, SLIDING),
    }
    projections = denses("attn.Wqkv", "attn.Wo", bias=checkpoint.flag("attention_bias"))
    activation = checkpoint.activation("hidden_activation", "gelu")
    mlp = MLP(denses("mlp.Wi", "mlp.Wo", bias=checkpoint.flag("mlp_bias")), activation, is_gated=True)

    def norm(name: str) -> LayerNorm:
        return LayerNorm(name, epsilon, checkpoint.flag("norm_bias"))

    def block(index: int, kind: str) -> Block:
        attention = Attention(projections, heads, depth, window=windows[kind], frequencies=frequencies[kind])
        first_norm = norm("attn_norm") if index else None  # the embeddings end in one
        return Block(f"layers.{index}.", (Residual(attention, first_norm), Residual(mlp, norm("mlp_norm"))))

    kinds = layer_types(checkpoint, [SLIDING if index % every else FULL for index in range(count)])
    positions = checkpoint.size("max_position_embeddings", 8192)
    activation = checkpoint.activation("classifier_activation", "gelu")
    head = Dense("head.dense", checkpoint.flag("classifier_bias"), activation), norm("head.norm")
    pooled = Classifier(
        (*head, Dense("classifier")), checkpoint.choice("classifier_pooling", ("cls", "mean"))
    )
    return Encoder(
        width,
        TokenEmbeddings("embeddings.tok_embeddings.weight", norm("embeddings.norm"), positions),
        [block(index, kind) for index, kind in enumerate(kinds)],
        norm("final_norm"),
        bert.classifier(checkpoint, pooled, before=head, spans="classifier"),
    )


FAMILY = Family(
    describe,
    bert.classes("ModernBert", [head for head in bert.HEADS if head != "PreTraining"]),
    options=OPTIONS,
    has_own_tokenizer=True,
    renames={r"^model\.": ""},
    unused=r"(head\.(dense|norm)|decoder)\.(weight|bias)$",  # the head for pre-training
)
