"""Made-up samples for a speech model: a voice that says nothing, and a transcript of unrelated prose."""

from collections.abc import Sequence

import numpy as np

from attn_export.data.recogniser import Recogniser
from attn_export.data.spectrogram import speech_of
from attn_export.model.original import Original
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Lengths
from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.tasks.speech.decoding import ENGLISH, TOKENS
from attn_runtime.tasks.speech.spectrogram import log_mel

_FORMANTS = ((280, 800), (900, 2300), (2400, 3100), (3300, 4200))  # hertz: where each resonance may lie
_TICKS_A_TOKEN = 3  # quick enough that the longest transcript fits in a window


def speech_sample(
    original: Original, graph: Lengths, prose: Sequence[str], random: np.random.Generator
) -> Arrays:
    spec = original.signature.inputs[0]
    settings = speech_of(original.task.preprocessor, spec)
    sample = {spec.name: log_mel(settings, voice(settings, random))[None]}
    if isinstance(original, Recogniser):
        sample[TOKENS] = _transcript(original, graph[0], prose, random)
    return sample


def voice(settings: Speech, random: np.random.Generator) -> Array:
    """Syllables and pauses in a quiet room, for some of a window."""
    rate, length = settings.sample_rate, int(settings.window * random.uniform(0.15, 1))
    pitch, parts = random.uniform(90, 230), []
    for _ in range(length // int(0.15 * rate) + 1):
        parts.append(_hiss(int(random.uniform(0.03, 0.1) * rate), rate, random))
        parts.append(_vowel(int(random.uniform(0.12, 0.22) * rate), rate, pitch, random))
        parts.append(np.zeros(int(random.choice([0, 0.04, 0.35], p=[0.5, 0.4, 0.1]) * rate)))
    room = 10 ** random.uniform(-3.5, -2) * random.standard_normal(length)
    return np.asarray(10 ** random.uniform(-1.7, -0.9) * (np.concatenate(parts)[:length] + room), np.float32)


def _vowel(length: int, rate: int, pitch: float, random: np.random.Generator) -> Array:
    """Pulses of a gliding pitch, through resonances that each pass the low frequencies."""
    cycles = (
        np.cumsum(pitch * np.linspace(random.uniform(0.85, 1.15), random.uniform(0.85, 1.15), length)) / rate
    )
    hertz = np.fft.rfftfreq(length, 1 / rate)
    response = 1 / (1 + 1j * hertz / 300)
    for low, high in _FORMANTS:
        centre = random.uniform(low, high)
        response *= centre**2 / (centre**2 - hertz**2 + 1j * hertz * (80 + centre / 25))
    return _shaped(np.diff(np.floor(cycles), prepend=0), response * (hertz > 50)) * random.uniform(0.5, 1.5)


def _hiss(length: int, rate: int, random: np.random.Generator) -> Array:
    hertz = np.fft.rfftfreq(length, 1 / rate)
    response = 1 / (1 + ((hertz - random.uniform(1500, 6500)) / 1200) ** 2)
    return _shaped(random.standard_normal(length), response) * 10 ** random.uniform(-1.7, -0.4)


def _shaped(source: Array, response: Array) -> Array:
    """Filtered, at unit power, and faded in and out."""
    sound = np.fft.irfft(np.fft.rfft(source) * response, len(source))
    return np.asarray(sound / (sound.std() or 1) * np.sqrt(np.hanning(len(source))))


def likely_language(task: Transcription) -> str:
    return task.language or (ENGLISH if ENGLISH in task.languages else next(iter(task.languages), ENGLISH))


def _transcript(
    original: Recogniser, length: int, prose: Sequence[str], random: np.random.Generator
) -> Array:
    task, last = original.task, int(original.signature.inputs[1].limit or 0) - 1
    ids = task.prompt(likely_language(task), task.translates, task.timestamps)
    time = task.first_timestamp
    while len(ids) < length:
        words = original.vocabulary.ids(f" {random.choice(prose)}")
        start, time = time, min(time + _TICKS_A_TOKEN * len(words), last)
        ids += [start, *words, time] if task.timestamps else words
    return np.array([ids[:length]], np.int32)
