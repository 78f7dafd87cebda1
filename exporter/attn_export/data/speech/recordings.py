"""The user's recordings as samples, through the code that prepares them on the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from attn_export.data.speech.features import speech_of
from attn_export.model.original import Original
from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError
from attn_runtime.tasks.speech.audio import blocks_of
from attn_runtime.tasks.speech.windows import Recording

MAX_WINDOWS = 64  # each is 1,500 tokens to the encoder, and takes seconds to transcribe and observe
MAX_PATHS = 1 << 20


def windows_of(paths: Iterable[Any], original: Original, label: str, notes: list[str]) -> Iterator[Arrays]:
    """Windows with sound in them, shared out among the recordings, which are taken in a random order."""
    spec, listed = original.signature.inputs[0], list(islice(paths, MAX_PATHS))
    settings, count, silent, is_cut = speech_of(original.task.preprocessor, spec), 0, 0, False
    for done, index in enumerate(np.random.default_rng(0).permutation(len(listed))):
        if count == MAX_WINDOWS:
            is_cut = True
            break
        before, share = count, max((MAX_WINDOWS - count) // (len(listed) - done), 1)
        with closing(blocks_of(listed[index], settings.sample_rate)) as blocks:
            recording = Recording(settings, blocks)
            while (window := recording.next_window()) and count - before < share:
                count += 1
                yield {spec.name: window.features}
                recording.skip(window.length)
        silent, is_cut = silent + (count == before), is_cut or window is not None
    if not count:
        raise AttnError(f"{label} holds only silence or steady noise. Give recordings of speech.")
    if silent:
        notes.append(f"{silent} recording(s) held only silence or steady noise, and were left out.")
    if is_cut:
        seconds = settings.window / settings.sample_rate
        notes.append(f"Of the audio, {count} windows of up to {seconds:g} s were used.")
