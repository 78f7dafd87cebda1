"""Photographs to a model's pixels."""

from __future__ import annotations

import os
import struct
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import TensorSpec
from attn_runtime.bundle.task import Images
from attn_runtime.errors import AttnError, first_line

MAX_PIXELS = 80_000_000
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
MIN_OVERSAMPLING = 3  # a JPEG decoded at this many times the wanted size resizes as the whole one does
# Pillow reads EPS by starting Ghostscript, and IPTC may hold an EPS. The others it only recognises.
_NOT_READ = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF
_TRANSPOSITIONS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # orientation -> Pillow's `Transpose`


def pillow() -> Any:
    """Its `Image` module."""
    try:
        from PIL import Image
    except ImportError:
        raise AttnError("image input needs Pillow. Run `pip install pillow`.") from None
    return Image


def _opened(path: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of size, where our own limit is lower, and of damaged metadata
        return pillow().open(path, formats=_formats())


@cache
def _formats() -> list[str]:
    pillow().init()
    return [name for name in pillow().ID if name not in _NOT_READ]


def is_image(path: Path) -> bool:
    """Whether it is meant as one, or Pillow finds it to be one under any other name."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        _opened(path).close()
    except Exception as error:  # Pillow may be missing, and its readers raise many kinds
        return type(error).__name__ == "DecompressionBombError"
    return True


def is_picture(item: Any) -> bool:
    """Whether this is a PIL image, told without importing Pillow."""
    return hasattr(item, "getbands")


def size_of(settings: Images, spec: TensorSpec) -> tuple[int, int, int]:
    """The model's height, width and channels."""
    first, second, third = (size for size in spec.shape if isinstance(size, int))
    return (second, third, first) if settings.channels_first else (first, second, third)


def scaled(settings: Images, pixels: Array) -> Array:
    """[..., height, width, channels] of 0 to 255 -> the model's layout and range."""
    low, high = np.array(settings.low, np.float32), np.array(settings.high, np.float32)
    if settings.channels_first:
        pixels, low, high = np.moveaxis(pixels, -1, -3), low[:, None, None], high[:, None, None]
    values = np.ascontiguousarray(pixels).astype(np.float32)
    values *= (high - low) / 255
    values += low
    return values


def prepare(settings: Images, spec: TensorSpec, item: Any, label: str) -> Array:
    """A path, a PIL image or a uint8 array [height, width, channels] -> one row of the model's input."""
    if not settings.low:
        raise AttnError(
            "this bundle does not know how its pixels are scaled, so it takes only arrays. Export it again: "
            "a Keras model with --pixel-range, or a checkpoint with its preprocessor_config.json."
        )
    pil, size, is_array = pillow(), size_of(settings, spec), isinstance(item, np.ndarray)
    try:
        if isinstance(item, (str, os.PathLike)):
            label = os.fspath(item)
            with _opened(item) as opened:
                pixels = _fitted(settings, size, opened, label, is_ours=True)
        elif is_picture(item):
            pixels = _fitted(settings, size, item, label)
        elif is_array and item.dtype == np.uint8 and item.shape[2:] in ((), (1,), (3,), (4,)):
            picture = pil.fromarray(item[..., 0] if item.shape[2:] == (1,) else item)
            pixels = _fitted(settings, size, picture, label)
        else:
            found = f"{item.dtype} {list(item.shape)}" if is_array else f"a {type(item).__name__}"
            raise AttnError(
                f"{label} is {found}; expected a path, a PIL image, or a uint8 array "
                "[height, width, channels]. Arrays that are prepared already go to `run`."
            )
    except AttnError:
        raise
    except pil.DecompressionBombError:
        raise AttnError(f"{label} has over {MAX_PIXELS:,} pixels, the limit. Scale it down first.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:  # what Pillow's readers raise
        cause = getattr(error, "strerror", None) or first_line(error)
        raise AttnError(
            f"cannot read {label}: {cause}. Expected a whole image in a format that Pillow reads, such as "
            "JPEG or PNG."
        ) from None
    return scaled(settings, pixels[None]).astype(spec.dtype, copy=False)


def _orientation(image: Any) -> Any:
    if image.format in ("PNG", "TIFF"):  # loading finds a late PNG tag, and turns a TIFF upright by itself
        image.load()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, OSError, struct.error):  # viewers show such a picture as it is stored
        return None


def _resized_size(settings: Images, width: int, height: int) -> tuple[int, int]:
    if len(settings.resize) == 1:
        (side,) = settings.resize
        return (side, int(side * height / width)) if width <= height else (int(side * width / height), side)
    return (settings.resize[1], settings.resize[0]) if settings.resize else (width, height)


def _fitted(
    settings: Images, size: tuple[int, int, int], image: Any, label: str, is_ours: bool = False
) -> Array:
    height, width, channels = size
    found = f"{label} is {image.width} x {image.height}"
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise AttnError(f"{found}; expected 1 to {MAX_PIXELS:,} pixels. Scale it first.")
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise AttnError(f"{label} has 32-bit pixels, whose range is unknown. Convert it to 8 or 16 bits.")
    orientation = _orientation(image)
    upright = image.size[::-1] if orientation in _SIDEWAYS else image.size
    target = _resized_size(settings, *upright)
    if target[0] * target[1] > MAX_PIXELS:
        raise AttnError(f"{found}, which is too long and thin to resize. Crop it first.")
    if is_ours:  # drafting changes the image, so a caller's is left alone
        spare = min(have // (MIN_OVERSAMPLING * wanted) for have, wanted in zip(upright, target))
        exact = (one for one in (8, 4, 2) if one <= spare and image.width % one == image.height % one == 0)
        if factor := next(exact, None):
            image.draft(None, (image.width // factor, image.height // factor))
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    image = _opaque(image, channels).resize(target, settings.resample)
    if settings.crop:  # what lies outside the image becomes black
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    if image.size != (width, height):
        raise AttnError(
            f"{found}; this model does not resize, and takes {width} x {height}. Resize it first."
        )
    return np.asarray(image).reshape(height, width, channels)


def _opaque(image: Any, channels: int) -> Any:
    """As grey or RGB of 8 bits, with white behind whatever is transparent."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray(np.clip(np.asarray(image) >> 8, 0, 255).astype(np.uint8))
    if "A" in image.getbands() or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
