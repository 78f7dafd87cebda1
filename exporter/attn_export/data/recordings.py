"""The user's recordings as samples, through the code that prepares them on the device."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from attn_export.data.recogniser import Recogniser
from attn_export.data.spectrogram import speech_of
from attn_export.model.original import Original
from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError
from attn_runtime.tasks.speech.audio import blocks_of
from attn_runtime.tasks.speech.windows import Recording

MAX_WINDOWS = 64  # each is 1,500 tokens to the encoder, and takes seconds to transcribe and observe
MAX_PATHS = 1 << 20


def windows_of(paths: Iterable[Any], original: Original, label: str, notes: list[str]) -> Iterator[Arrays]:
    """The windows that `transcribe` would use. An encoder alone may be for any sound, so it gets all."""
    listed = list(islice(paths, MAX_PATHS))
    if isinstance(original, Recogniser) and (
        yield from _windows_from_each(listed, original, notes, vad=True)
    ):
        return
    if not (yield from _windows_from_each(listed, original, notes, vad=False)):
        raise AttnError(f"{label} holds only silence. Give recordings of speech.")
    if isinstance(original, Recogniser):
        notes.append(f"No voice was found in {label}, so all its sound was used.")


def _windows_from_each(
    paths: list[Any], original: Original, notes: list[str], vad: bool
) -> Generator[Arrays, None, int]:
    """Each recording, in a random order, gets its share of the windows. Returns how many there were."""
    spec = original.signature.inputs[0]
    settings, count, is_cut = speech_of(original.task.preprocessor, spec), 0, False
    paths_by_note: dict[str, list[Any]] = {}  # each note, and the recordings that it is about
    for done, index in enumerate(np.random.default_rng(0).permutation(len(paths))):
        if count == MAX_WINDOWS:
            is_cut = True
            break
        before, share = count, max((MAX_WINDOWS - count) // (len(paths) - done), 1)
        own: list[str] = []
        with closing(blocks_of(paths[index], settings.sample_rate, None, own)) as blocks:
            recording = Recording(settings, blocks, own, vad=vad)
            while (window := recording.next_window()) and count - before < share:
                count += 1
                yield {spec.name: window.features}
                recording.skip(window.length)
        is_cut = is_cut or window is not None
        if count == before:
            own = [f"Left out, as there is no {'voice' if vad else 'sound'}."]
        for note in own:
            paths_by_note.setdefault(note, []).append(paths[index])
    if not count:
        return 0
    for note, (first, *others) in paths_by_note.items():
        notes.append(f"{first} and {len(others)} more: {note}" if others else f"{first}: {note}")
    if is_cut:
        seconds = settings.window / settings.sample_rate
        notes.append(f"Of the audio, {count} windows of up to {seconds:g} s were used.")
    return count
