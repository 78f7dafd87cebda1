"""A file or an array as blocks of mono float32 at one rate, so that memory does not grow with its length."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError
from attn_runtime.tasks.speech import files

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")
BLOCK_VALUES = 1 << 17
MIN_RATE, MAX_RATE, MAX_CHANNELS = 1_000, 1_000_000, 64
MAX_PEAK = 64.0  # full scale is 1; this far above it, the values are unscaled integers
OPPOSED = -0.2  # a correlation this low means that a channel is inverted

Blocks = Generator[Array, None, None]


def blocks_of(audio: Any, rate: int, given_rate: float | None, notes: list[str]) -> Blocks:
    """A path, or an array [samples] or [samples, channels] at `given_rate`, resampled to `rate`."""
    if not isinstance(audio, (str, os.PathLike)):
        given_rate = rate if given_rate is None else given_rate
        return _converted(_array_blocks(_checked_array(audio)), given_rate, rate, "the audio")
    if given_rate is not None:
        raise AttnError(f"got a sample_rate for {audio}; a file states its own. Give it only with an array.")
    return _from_file(os.fspath(audio), rate, notes)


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
    if len(channels) > 1:
        channels = channels * _polarities(channels)[:, None]
    return np.asarray(sum(channels[1:], channels[0]) / np.float32(len(channels)))


def _polarities(channels: Array) -> Array:
    """-1 for each channel that would cancel the loudest in their mean, and 1 for the others."""
    centred = channels - channels.mean(1, keepdims=True)
    sizes = np.sqrt(np.einsum("cs,cs->c", centred, centred))
    loudest = sizes.argmax()
    is_opposed = np.einsum("cs,s->c", centred, centred[loudest]) < OPPOSED * sizes * sizes[loudest]
    return np.where(is_opposed == is_opposed[0], 1, -1).astype(np.float32)


def _checked_array(audio: Any) -> Array:
    try:
        array = np.asarray(audio)
    except ValueError:
        raise AttnError("the audio is ragged; expected one recording. Pass each on its own.") from None
    if array.dtype.kind != "f" and array.dtype.name not in ("uint8", "int16", "int32"):
        advice = ""
        if isinstance(audio, bytes):
            advice = " For raw 16-bit samples, pass np.frombuffer(audio, np.int16)."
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


def _from_file(path: str, rate: int, notes: list[str]) -> Blocks:
    with closing(files.blocks_in(path, BLOCK_VALUES, notes)) as blocks:
        for given_rate, group in groupby(blocks, itemgetter(0)):  # joined recordings may differ in rate
            yield from _converted(map(itemgetter(1), group), given_rate, rate, path)
