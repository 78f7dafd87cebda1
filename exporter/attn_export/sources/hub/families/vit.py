"""The Vision Transformer."""

from attn_export.sources.hub.architecture import (
    MLP,
    Attention,
    Classifier,
    Dense,
    Encoder,
    LayerNorm,
    PatchEmbeddings,
    Residual,
    alike,
    denses,
)
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import bert
from attn_export.sources.hub.settings.images import processing_of
from attn_runtime.bundle.task import Images

OPTIONS = "encoder_stride image_size num_channels patch_size qkv_bias"
UNUSED = r"embeddings\.mask_token$|pooler\.dense\.(weight|bias)$|decoder\."
# Releases of transformers save different names. We read those of the first.
ATTENTION = (*(f"attention.attention.{one}" for one in ("query", "key", "value")), "attention.output.dense")
NEWER_ATTENTION = {rf"attention\.{letter}_proj": name for letter, name in zip("qkvo", ATTENTION, strict=True)}
_NEWER_NAMES = {
    r"^layers\.": "encoder.layer.",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}


def patches(checkpoint: Checkpoint, images: Images, size: tuple[int, int]) -> PatchEmbeddings:
    patch = checkpoint.sides("patch_size")
    if size[0] < patch[0] or size[1] < patch[1]:
        raise checkpoint.unsupported(f"images of {size} pixels", f"those that hold a patch of {patch} are")
    names = (
        f"embeddings.{one}" for one in ("patch_embeddings.projection", "cls_token", "position_embeddings")
    )
    projection, class_token, positions = names
    return PatchEmbeddings(projection, class_token, positions, images, size, patch)


def describe(checkpoint: Checkpoint) -> Encoder:
    count, width, heads, depth = checkpoint.sizes()
    epsilon, size = checkpoint.number("layer_norm_eps", 1e-12), checkpoint.sides("image_size")
    images, prepared_size = processing_of(checkpoint, "ViT")
    if prepared_size not in (None, size):
        raise checkpoint.unsupported(
            f"an image processor that gives {prepared_size} for a model of {size}", "equal sizes are"
        )
    mlp = MLP(denses("intermediate.dense", "output.dense"), checkpoint.activation("hidden_act", "gelu"))
    blocks = alike(
        "encoder.layer",
        count,
        Residual(Attention(denses(*ATTENTION), heads, depth), LayerNorm("layernorm_before", epsilon)),
        Residual(mlp, LayerNorm("layernorm_after", epsilon)),
    )
    classifier = Classifier([Dense("classifier")]) if checkpoint.head == "ImageClassification" else None
    return Encoder(
        width, patches(checkpoint, images, size), blocks, LayerNorm("layernorm", epsilon), classifier
    )


FAMILY = Family(
    describe,
    bert.classes("ViT", ("MaskedImageModeling", "ImageClassification")),
    options=OPTIONS,
    renames={r"^vit\.": ""} | NEWER_ATTENTION | _NEWER_NAMES,
    unused=UNUSED,
)
