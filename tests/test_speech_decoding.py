"""Whisper's rules for tokens and segments, on scripted logits."""

from dataclasses import replace

import numpy as np
import pytest

from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.tasks.speech.decoding import TOKENS, decode
from attn_runtime.tasks.speech.segments import timed_pieces
from attn_runtime.tasks.speech.vad import CHUNK
from attn_runtime.tasks.speech.window_decoder import WindowDecoder
from attn_runtime.tasks.speech.windows import Window
from tests.checkpoints import recorded
from tests.speech import CONTEXT, DRAWN, ENGLISH_ONLY, IDS, RATE, VOCABULARY, drawn_logits

END, ZERO = IDS["endoftext"], IDS["notimestamps"] + 1
TASK = Transcription("logits", start=END + 1, end=END, no_speech=IDS["nospeech"], first_timestamp=ZERO)


class Scripted:
    """A stream whose logits are a function of the tokens after the start."""

    def __init__(self, logits_after, limit=200):
        self.logits_after, self.limit, self.fed = logits_after, limit, []

    def reset(self, given=None):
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


def window_of(seconds, *phrases, is_cut=False, probability=1.0):
    times = np.arange(seconds * RATE // CHUNK) * CHUNK / RATE
    voice = probability * sum((start <= times) & (times < end) for start, end in phrases)
    return Window(Speech(), 0, np.ones(seconds * RATE, np.float32), voice, is_cut)


def tokens_of(script):
    return [ZERO + round(one * 50) if isinstance(one, float) else one for one in script]


@pytest.mark.parametrize(
    ("script", "window", "pieces", "settled"),
    [
        ([0.0, 7, 2.0, 3.0, 8, 9, 4.0], window_of(5, (0, 2), (3, 4)), [(0, 2, [7]), (3, 4, [8, 9])], 5),
        ([0.0, 7, 9.0, 9.0, 8, 12.0], window_of(5, (0, 5)), [(0, 5, [7])], 5),  # invented after the end
        ([0.0, 7, 8], window_of(30, (0, 30)), [(0, 30, [7, 8])], 30),
        ([0.0, 7, 20.0, 21.0, 8], window_of(30, (0, 30), is_cut=True), [(0, 20, [7])], 20),
        ([0.0, 7, 20.0, 20.0], window_of(30, (0, 20)), [(0, 20, [7])], 30),
        ([0.0, 7, 20.0], window_of(30, (0, 30)), [(0, 20, [7])], 20),  # it stopped within a phrase
        ([0.0, 7, 9.0], window_of(20, (0, 9), (12, 19)), [(0, 9, [7])], 11.5),  # or before one
        ([0.0, 7, 4.0, 15.0, 8, 19.0], window_of(20, (0, 4), (6, 12), (15, 19)), [(0, 4, [7])], 5.5),
        ([0.0, 7, 28.0, 28.0], window_of(30, (0, 29)), [(0, 28, [7])], 30),  # timed early: not heard twice
        ([], window_of(30, (0, 30)), [], 30),
    ],
)
def test_segments_and_where_the_next_window_starts(script, window, pieces, settled):
    found, done = timed_pieces(tokens_of(script), ZERO, window)
    assert [(one.start / RATE, one.end / RATE, one.tokens) for one in found] == pieces
    assert done / RATE == pytest.approx(settled, abs=0.1)


def heard(logits_after, window, timestamps=True):
    notes = []
    decoder = WindowDecoder(lambda _: Scripted(logits_after), TASK, "en", False, timestamps)
    pieces, settled = decoder.transcribe(window, notes)
    return [piece.tokens for piece in pieces], settled / RATE, "".join(notes)


def test_repeats_are_heard_apart_from_the_speech_after_them():
    said = [7, 8] * 19
    script = [ZERO, *said, ZERO + 50, END]
    pieces, settled, _ = heard(lambda fed: preferring(script[len(fed)]), window_of(20, (0, 8), (10, 20)))
    assert (pieces, settled < 10) == ([said], True)


def test_an_endless_loop_costs_only_its_own_phrase():
    _, settled, note = heard(lambda fed: preferring(7, 8), window_of(20, (0, 8), (10, 20)), timestamps=False)
    assert (8 < settled < 10, "repeated itself" in note) == (True, True)


def test_the_models_doubt_does_not_overrule_a_sure_voice():
    def logits_after(fed):
        return preferring([7, END][len(fed) - 1], lead=4) if fed else preferring(IDS["nospeech"])

    assert heard(logits_after, window_of(3, (0, 3)), timestamps=False) == ([[7]], 3, "")
    pieces, _, note = heard(logits_after, window_of(3, (0, 3), probability=0.4), timestamps=False)
    assert (pieces, "no speech" in note) == ([], True)


def test_a_doubtful_language_is_detected_again():
    task = replace(TASK, languages={code: IDS[code] for code in ("en", "de")})
    likeliest = []

    def logits_after(fed):
        return preferring([7, END][len(fed) - 2]) if fed[1:] else preferring(likeliest[-1])

    decoder = WindowDecoder(lambda _: Scripted(logits_after), task, None, False, False)
    for code, probability, expected in (("en", 0.4, "en"), ("de", 1, "de"), ("en", 1, "de")):
        likeliest.append(IDS[code])
        decoder.transcribe(window_of(3, (0, 3), probability=probability), [])
        assert decoder.language == expected
