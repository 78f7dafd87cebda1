"""DINOv2: a ViT with scaled branches, whose positions are resized to the image."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from attn_export.sources.hub.architecture import (
    MLP,
    Attention,
    Classifier,
    Dense,
    Encoder,
    LayerNorm,
    Residual,
    alike,
    denses,
)
from attn_export.sources.hub.checkpoint import Checkpoint, Family
from attn_export.sources.hub.families import vit
from attn_export.sources.hub.settings.images import processing_of
from attn_runtime.arrays import Array


def _bicubic(old: int, new: int) -> Array:
    """[new, old]: PyTorch's bicubic resize, whose kernel has a = -0.75 where TensorFlow's has -0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[np.clip(taps, 0, old - 1).astype(int)])


def _resized(grid: tuple[int, int], stored: Array) -> Array:
    old = math.isqrt(len(stored) - 1)
    down, across = (_bicubic(old, side) for side in grid)
    fitted = np.einsum("ay,bx,yxc->abc", down, across, stored[1:].reshape(old, old, -1), optimize=True)
    return np.vstack([stored[:1], fitted.reshape(math.prod(grid), -1)]).astype(np.float32)


def describe(checkpoint: Checkpoint) -> Encoder:
    count, width, heads, depth = checkpoint.sizes()
    epsilon = checkpoint.number("layer_norm_eps", 1e-6)
    images, prepared_size = processing_of(checkpoint, "Bit")
    if images.low and not prepared_size:
        raise checkpoint.unsupported(
            "an image processor that keeps each image's own shape (do_center_crop is false)",
            "a crop, or a size with a height and a width, is",
        )
    patches = vit.patches(checkpoint, images, prepared_size or checkpoint.sides("image_size"))
    attention = Attention(denses(*vit.ATTENTION), heads, depth)
    mlp = MLP(denses("mlp.fc1", "mlp.fc2"), checkpoint.activation("hidden_act", "gelu"))
    blocks = alike(
        "encoder.layer",
        count,
        Residual(attention, LayerNorm("norm1", epsilon), scale="layer_scale1.lambda1"),
        Residual(mlp, LayerNorm("norm2", epsilon), scale="layer_scale2.lambda1"),
    )
    return Encoder(
        width,
        replace(patches, resize=partial(_resized, patches.grid)),
        blocks,
        LayerNorm("layernorm", epsilon),
        Classifier([Dense("classifier")], "cls_and_mean")
        if checkpoint.head == "ImageClassification"
        else None,
        embeds_class_token=True,
    )


FAMILY = Family(
    describe,
    ("Dinov2Model", "Dinov2ForImageClassification"),
    options=f"""{vit.OPTIONS} apply_layernorm drop_path_rate layerscale_value mlp_ratio out_features
        out_indices reshape_hidden_states stage_names use_mask_token""",
    fixed={"use_swiglu_ffn": False},
    renames={r"^dinov2\.": ""} | vit.NEWER_ATTENTION,
    unused=vit.UNUSED,
)
