"""Find out whether a Whisper was tuned without timestamps. No file of a checkpoint says so."""

from collections.abc import Callable

import numpy as np

from attn_export.data.synthetic_speech import likely_language, voice
from attn_runtime.arrays import Array
from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.tasks.speech.decoding import TOKENS, Decoder, log_sum
from attn_runtime.tasks.speech.spectrogram import log_mel

# The log-odds of "no timestamps" as the token after the task. Whisper learnt both ways, and tiny, base and
# small stay under 2.7. Tuning teaches that token like any other: tiny passed 4 within 40 steps.
TUNED_LOG_ODDS = 4.0
VOICES = 2


def writes_timestamps(listen: Callable[[Array], Decoder], task: Transcription, settings: Speech) -> bool:
    prompt = np.array([task.prompt(likely_language(task), task.translates, timestamps=True)], np.int32)
    untimed, odds = task.first_timestamp - 1, []
    for seed in range(VOICES):
        features = log_mel(settings, voice(settings, np.random.default_rng(seed)))
        logits = listen(features[None]).advance({TOKENS: prompt})[str(task.output)][0, -1]
        odds.append(logits[untimed] - log_sum(np.delete(logits, untimed)))
    return bool(np.mean(odds) < TUNED_LOG_ODDS)
