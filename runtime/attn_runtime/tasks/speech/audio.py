"""A file or an array as blocks of mono float32 at one rate, so that memory does not grow with its length."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Generator, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError, first_line

SUFFIXES = (".wav", ".flac")
BLOCK_VALUES = 1 << 17
MIN_RATE, MAX_RATE, MAX_CHANNELS = 1_000, 1_000_000, 64
MAX_PEAK = 64.0  # full scale is 1; this far above it, the values are unscaled integers
# A program that writes WAV to a pipe cannot know the length, and states about 2 or 4 GiB.
_OPEN_ENDED_BYTES = 0x7FFF0000
_UNSTATED_FRAMES = 1 << 62
_SHORT_DATA = re.compile(r"^\s*data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_EXPECTED = "Expected a whole WAV or FLAC file"

Blocks = Generator[Array, None, None]


def files_under(folder: Path) -> Iterator[Path]:
    """The recordings in a folder and its subfolders, in a fixed order. Hidden files are left out."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        visible = (name for name in sorted(names) if not name.startswith("."))
        yield from (Path(parent, name) for name in visible if name.lower().endswith(SUFFIXES))


def blocks_of(audio: Any, rate: int, given_rate: float | None = None) -> Blocks:
    """A path, or an array [samples] or [samples, channels] at `given_rate`, resampled to `rate`."""
    if not isinstance(audio, (str, os.PathLike)):
        given_rate = rate if given_rate is None else given_rate
        return _converted(_array_blocks(_checked_array(audio)), given_rate, rate, "the audio")
    if given_rate is not None:
        raise AttnError(f"got a sample_rate for {audio}; a file states its own. Give it only with an array.")
    return _from_file(os.fspath(audio), rate)


def _converted(blocks: Iterator[Array], given_rate: Any, rate: int, label: str) -> Blocks:
    """[samples, channels] at `given_rate` -> [samples] at `rate`."""
    if not isinstance(given_rate, Real) or not MIN_RATE <= float(given_rate) <= MAX_RATE:
        raise AttnError(
            f"{label} has the sample rate {given_rate!r}; expected {MIN_RATE} to {MAX_RATE}, in hertz."
        )
    mono = (_mono(block, label) for block in blocks)
    if given_rate == rate:
        yield from mono
        return
    try:
        import soxr
    except ImportError:
        raise AttnError(
            f"{label} is at {given_rate} Hz, and resampling it needs soxr. Run `pip install soxr`, "
            f"or record at {rate} Hz."
        ) from None
    resampler = soxr.ResampleStream(float(given_rate), rate, 1, dtype="float32")
    yield from map(resampler.resample_chunk, mono)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _mono(block: Array, label: str) -> Array:
    peak = float(np.abs(block).max())
    if not np.isfinite(peak):
        raise AttnError(f"{label} holds NaN or infinity; expected samples from -1 to 1. Clean it first.")
    if peak > MAX_PEAK:
        raise AttnError(
            f"{label} has float samples as large as {peak:g}; expected -1 to 1. "
            "If they were 16-bit integers, divide them by 32768."
        )
    channels = block.astype(np.float32, copy=False).T
    return np.asarray(sum(channels[1:], channels[0]) / np.float32(len(channels)))


def _checked_array(audio: Any) -> Array:
    try:
        array = np.asarray(audio)
    except ValueError:
        raise AttnError("the audio is ragged; expected one recording. Pass each on its own.") from None
    if array.dtype.kind != "f" and array.dtype.name not in ("uint8", "int16", "int32"):
        advice = " For raw 16-bit samples, pass np.frombuffer(audio, np.int16)." * isinstance(audio, bytes)
        found = f"an array of {array.dtype}" if array.dtype.kind in "iubc" else f"a {type(audio).__name__}"
        raise AttnError(
            f"the audio is {found}; expected one path, or an array of floats, int16, int32 or uint8.{advice}"
        )
    if not array.size:
        raise AttnError("the audio is empty; expected at least one sample.")
    if array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[1] > MAX_CHANNELS):
        raise AttnError(
            f"the audio has shape {list(array.shape)}; expected [samples] or [samples, channels]. "
            "Transpose it if the channels come first. A spectrogram goes to `run`."
        )
    return array.reshape(len(array), -1)


def _array_blocks(array: Array) -> Iterator[Array]:
    step = BLOCK_VALUES // array.shape[1]
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if block.dtype.kind != "f":  # full scale is the type's range; unsigned silence is in its middle
            block = block.astype(np.float32) / 2 ** (8 * block.itemsize - 1) - (block.dtype.kind == "u")
        yield block


def _from_file(path: str, rate: int) -> Blocks:
    try:
        import soundfile
    except (ImportError, OSError) as error:  # OSError if it finds no libsndfile
        raise AttnError(
            f"audio files need soundfile ({first_line(error)}). Run `pip install soundfile soxr`, "
            "or on a 32-bit system `sudo apt install python3-soundfile`."
        ) from None

    class InOrder(soundfile.SoundFile):
        def seekable(self) -> bool:  # else each read ends in a seek, which a FLAC of unstated length fails
            return False

    _require_content(path)
    try:
        with InOrder(os.fsencode(path)) as file:
            yield from _converted(_file_blocks(file, path), file.samplerate, rate, path)
    except (RuntimeError, TypeError) as error:  # TypeError for a name that ends in .raw
        cause = (getattr(error, "error_string", "") or first_line(error)).rstrip(".")
        raise AttnError(
            f"cannot read {path}: it is damaged or is not audio ({cause}). "
            f"{_EXPECTED}; convert other formats with sox or ffmpeg."
        ) from None


def _require_content(path: str) -> None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise AttnError(f"cannot read {path}: {cause}. {_EXPECTED}.") from None
    if stat.S_ISDIR(status.st_mode):
        raise AttnError(f"{path} is a folder. {_EXPECTED}.")
    if stat.S_ISREG(status.st_mode) and not status.st_size:
        raise AttnError(f"{path} is empty. {_EXPECTED}.")
    if not os.access(path, os.R_OK):
        raise AttnError(f"cannot read {path}: permission denied. Make it readable.")


def _file_blocks(file: Any, path: str) -> Iterator[Array]:
    # libsndfile reads what is left of a WAV file that was cut short, and says so only in its log.
    short = _SHORT_DATA.search(file.extra_info)
    if short and int(short[2]) < int(short[1]) < _OPEN_ENDED_BYTES:
        raise _cut_short(path, f"{short[2]} of {short[1]} bytes of audio")
    count = 0
    while len(block := file.read(BLOCK_VALUES // file.channels, "float32", always_2d=True)):
        count += len(block)
        yield block
    if file.format == "FLAC" and count < file.frames < _UNSTATED_FRAMES:
        raise _cut_short(path, f"{count} of {file.frames} samples")
    if not count:
        raise AttnError(f"{path} is empty: it has a header and no samples. Record it again.")


def _cut_short(path: str, found: str) -> AttnError:
    return AttnError(
        f"{path} is damaged: it was cut short, and holds {found}. "
        "Copy it again, or save what is left with `sox IN OUT`."
    )
