"""Whisper's rules for tokens and segments, on scripted logits."""

from dataclasses import replace

import numpy as np
import pytest

from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.tasks.speech.decoding import TOKENS, decode
from attn_runtime.tasks.speech.segments import pieces_of
from attn_runtime.tasks.speech.spectrogram import log_mel
from attn_runtime.tasks.speech.windows import Window
from tests.checkpoints import recorded
from tests.speech import CONTEXT, DRAWN, ENGLISH_ONLY, IDS, RATE, VOCABULARY, drawn_logits, voice

END, ZERO = IDS["endoftext"], IDS["notimestamps"] + 1
TASK = Transcription("logits", start=END + 1, end=END, no_speech=IDS["nospeech"], first_timestamp=ZERO)


class Scripted:
    """A stream whose logits are a function of the tokens after the start."""

    def __init__(self, logits_after, limit=200):
        self.logits_after, self.limit, self.fed = logits_after, limit, []

    def reset(self):
        self.fed = []

    def advance(self, given):
        self.fed += given[TOKENS][0].tolist()
        assert len(self.fed) <= self.limit
        return {"logits": self.logits_after(self.fed[1:])[None, None]}


def preferring(*tokens, lead=20):
    logits = np.zeros(VOCABULARY, np.float32)
    logits[list(tokens)] = lead - 3 * np.arange(len(tokens))
    return logits


def test_the_rules_are_those_of_transformers():
    task = replace(TASK, latest_first_tick=5, suppressed=tuple(ENGLISH_ONLY["suppress_tokens"]))
    expected = recorded("speech.npz", "drawn")["tokens"]
    assert len(expected) == DRAWN
    for seed, tokens in enumerate(expected):
        stream = Scripted(lambda fed, seed=seed: drawn_logits(seed, len(fed) + 1), CONTEXT)
        assert decode(stream, task, None).tokens == tokens[tokens != END].tolist()


@pytest.mark.parametrize("phrase", [[7], [7, 8, 9], list(range(10, 22))])
def test_a_loop_is_left_after_its_first_round(phrase):
    rest = [50, 51, ZERO + 9]

    def logits_after(fed):
        if rest[0] in fed:
            return preferring([*rest, END][len(fed) - fed.index(rest[0])])
        return preferring(phrase[(len(fed) - 1) % len(phrase)], rest[0]) if fed else preferring(ZERO)

    assert decode(Scripted(logits_after), TASK, None).tokens == [ZERO, *phrase, *rest]


def test_a_model_that_only_loops_is_stopped():
    stream = Scripted(lambda fed: preferring(7, 8) if fed else preferring(ZERO))
    assert len(decode(stream, TASK, None).tokens) < 8


def test_what_people_repeat_is_kept():
    timed = [token for tick in range(12) for token in (ZERO + tick, 7, 8, 9, ZERO + tick + 1)]
    for script in (timed, [ZERO, *[7, 8] * 8, ZERO + 9], [ZERO, *list(range(10, 22)) * 4, ZERO + 9]):
        stream = Scripted(lambda fed, script=script: preferring([*script, END][len(fed)]))
        assert decode(stream, TASK, None).tokens == script


@pytest.mark.parametrize(
    ("no_speech", "lead", "is_speech"),
    [(0.5, 4.2, True), (0.7, 4.2, False), (0.7, 5.2, True), (0.9, 5.2, False), (0.9, 20, True)],
)
def test_a_window_is_silent_if_the_model_says_so_and_is_unsure(no_speech, lead, is_speech):
    def logits_after(fed):
        if fed:
            return preferring([7, 8, 9, END][len(fed) - 1], lead=lead)
        logits = preferring(ZERO)
        logits[IDS["nospeech"]] = logits[ZERO] + np.log(no_speech / (1 - no_speech))
        return logits

    decoded = decode(Scripted(logits_after), TASK, None)
    assert (decoded.tokens, decoded.is_speech) == ([ZERO, 7, 8, 9], is_speech)


@pytest.mark.parametrize(
    ("script", "seconds", "sounding", "pieces", "settled"),
    [
        ([0.0, 7, 2.0, 3.0, 8, 9, 4.0], 5, 5, [(0, 2, [7]), (3, 4, [8, 9])], 5),
        ([0.0, 7, 9.0, 9.0, 8, 12.0], 5, 5, [(0, 5, [7])], 5),  # nothing is said after the audio's end
        ([0.0, 7, 8], 30, 30, [(0, 30, [7, 8])], 30),
        ([0.0, 7, 20.0, 21.0, 8], 30, 30, [(0, 20, [7])], 20),
        ([0.0, 7, 20.0, 20.0], 30, 30, [(0, 20, [7])], 20),
        ([0.0, 7, 20.0], 30, 20, [(0, 20, [7])], 30),
        ([0.0, 7, 20.0], 30, 30, [(0, 20, [7])], 20),  # it passed over some speech
        ([0.0], 30, 30, [], 30),
        ([], 30, 30, [], 30),
    ],
)
def test_segments_and_where_the_next_window_starts(script, seconds, sounding, pieces, settled):
    tokens = [ZERO + round(one * 50) if isinstance(one, float) else one for one in script]
    features = log_mel(Speech(), np.tile(voice(1), sounding))[None]
    found, done = pieces_of(tokens, ZERO, Speech(), Window(60 * RATE, seconds * RATE, seconds < 30, features))
    assert [(one.start / RATE - 60, one.end / RATE - 60, one.tokens) for one in found] == pieces
    assert done / RATE == pytest.approx(settled, abs=0.3)
