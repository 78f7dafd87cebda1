"""A checkpoint's image processor."""

from typing import Any

import numpy as np

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.bundle.task import Images
from attn_runtime.errors import AttnError, first_line

_COMMON: dict[str, Any] = {
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
_VIT = _COMMON | {"size": 224, "resample": 2, "default_to_square": True, "do_center_crop": False}
_VIT |= {"image_mean": 0.5, "image_std": 0.5, "crop_size": None}
_BIT = _VIT | {"resample": 3, "default_to_square": False, "do_center_crop": True, "crop_size": 224}
_BIT |= {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_DEFAULTS = {"ViT": _VIT, "Bit": _BIT}  # those of each class in transformers
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_HARMLESS = (*_CLASS_KEYS, "processor_class", "do_convert_rgb", "data_format", "disable_grouping", "device")


def processing_of(checkpoint: Checkpoint, usual_class: str) -> tuple[Images, tuple[int, int] | None]:
    """How images are prepared, and the height and width that this gives every image, if it gives one."""
    found = checkpoint.settings("processor_config.json").get("image_processor")
    found = found or checkpoint.settings("preprocessor_config.json")
    if not found:
        return Images(), None
    given = {key: value for key, value in found.items() if value is not None and not key.startswith("_")}
    name = str(next((given[key] for key in _CLASS_KEYS if key in given), usual_class))
    defaults = _DEFAULTS.get(name.split("ImageProcessor")[0].removesuffix("FeatureExtractor"))
    if defaults is None:
        raise checkpoint.unsupported(
            f"the image processor {name}", "ViTImageProcessor and BitImageProcessor are"
        )
    for key, value in given.items():
        if key not in (*defaults, *_HARMLESS) and value is not False:
            raise checkpoint.unsupported(f"the image setting {key}", "resizing, cropping and scaling are")
    # Only the known settings go into the bundle: others may hold paths of the computer that saved them.
    stated = {key: given.get(key, default) for key, default in defaults.items()}
    try:
        return _processing(stated, checkpoint.config.get("num_channels", 3))
    except (ValueError, TypeError) as error:
        raise AttnError(
            f"{checkpoint.name} has image settings that are not implemented: {first_line(error)}. "
            "Use another checkpoint."
        ) from None


def _sides(key: str, value: Any, square: bool) -> tuple[int, ...]:
    sides = [value] * (1 + square) if isinstance(value, int) else value
    if isinstance(value, dict):
        names = sorted(name for name in value if value[name] is not None)
        sides = [value[name] for name in names] if names in (["height", "width"], ["shortest_edge"]) else None
    if not (
        isinstance(sides, list)
        and len(sides) in (1, 2)
        and all(isinstance(one, int) and one > 0 for one in sides)
    ):
        raise ValueError(f"{key} is {value!r}; expected a height and a width, or a shortest_edge")
    return tuple(sides)


def _processing(stated: dict[str, Any], channels: int) -> tuple[Images, tuple[int, int] | None]:
    if channels not in (1, 3):
        return Images(), None
    if stated["resample"] not in range(6):
        raise ValueError(f"resample is {stated['resample']!r}; expected one of Pillow's filters, 0 to 5")
    resize = _sides("size", stated["size"], stated["default_to_square"]) if stated["do_resize"] else ()
    crop = _sides("crop_size", stated["crop_size"], True) if stated["do_center_crop"] else ()
    ends = np.outer([0, 255], np.ones(channels)) * (
        float(stated["rescale_factor"]) if stated["do_rescale"] else 1
    )
    if stated["do_normalize"]:
        if not np.all(np.array(stated["image_std"], float) > 0):
            raise ValueError(f"image_std is {stated['image_std']!r}; expected positive numbers")
        ends = (ends - np.broadcast_to(stated["image_mean"], channels)) / np.broadcast_to(
            stated["image_std"], channels
        )
    low, high = map(tuple, ends.tolist())
    final = crop or resize
    shown = {key: value for key, value in stated.items() if value is not None and key != "default_to_square"}
    images = Images(shown, low, high, resize, bool(crop), stated["resample"])
    return images, (final[0], final[1]) if len(final) == 2 else None
