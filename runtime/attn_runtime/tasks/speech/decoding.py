"""Write the tokens of one window: the likeliest at each step that Whisper's rules allow.

With timestamps they come as segments, each `timestamp text... timestamp`. The last may lack its end, or its
text too. Without, they are text alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.transcription import Transcription

FEATURES, TOKENS = "input_features", "decoder_input_ids"
ENGLISH = "en"
# Above this probability of "no speech", the tokens need this mean log-probability to be believed.
# The first rule is Whisper's own. A click passes it as "you", at 0.96 and -0.9; single words stay under 0.6.
NO_SPEECH_RULES = {0.6: -1.0, 0.8: -0.6}
# A loop is a phrase this many times in a row, over at least this many tokens.
LOOP_REPEATS, LOOP_TOKENS = 5, 32
MAX_LOOPS = 3  # in one window


class Decoder(Protocol):
    """What is needed of a stream that was started on the window."""

    @property
    def limit(self) -> int | None: ...

    def advance(self, given: Arrays, /) -> Arrays: ...

    def reset(self) -> None: ...


class Decoded(NamedTuple):
    language: str
    certainty: float  # the language's probability; 1 if it was given
    prompt: list[int]
    tokens: list[int]  # without the end token
    is_speech: bool
    is_whole: bool  # the model came to its own end, without a loop


def decode(
    stream: Decoder,
    task: Transcription,
    language: str | None,
    translate: bool = False,
    timestamps: bool = True,
    *,
    loop_tokens: int = LOOP_TOKENS,
    max_loops: int = MAX_LOOPS,
) -> Decoded:
    """Without a `language`, the model's likeliest is taken."""

    def after(tokens: Sequence[int]) -> Array:
        return stream.advance({TOKENS: np.array([tokens], np.int32)})[str(task.output)][0, -1]

    logits, certainty = after([task.start]), 1.0
    no_speech = math.exp(logits[task.no_speech] - log_sum(logits))
    needed = [score for probability, score in NO_SPEECH_RULES.items() if no_speech > probability]
    if task.languages and not language:
        each = logits[list(task.languages.values())]
        language, certainty = list(task.languages)[each.argmax()], math.exp(each.max() - log_sum(each))
    prompt = task.prompt(language, translate, timestamps)
    if prompt[1:]:
        logits = after(prompt[1:])
    if not timestamps:
        logits[list(task.suppressed_first)] = -np.inf

    suppressed, room = np.array(task.suppressed, np.intp), (stream.limit or 0) - len(prompt)
    tokens: list[int] = []
    scores: list[float] = []  # log-probabilities, which take a pass over the vocabulary; so only if in doubt
    loops = 0
    while True:
        logits[suppressed] = -np.inf
        if timestamps:
            words, times, earliest = _allowed(task, tokens, logits)
        else:
            words, times, earliest = logits[: task.end + 1], logits[:0], 0
        token = _likeliest(words, times, earliest, task.end)
        if needed:
            scores.append(float(logits[token]) - log_sum(np.concatenate([words, times])))
        if token == task.end:
            break
        tokens.append(token)
        if (again := _loop_start(tokens, min(loop_tokens, max(room // 2, LOOP_TOKENS)))) is not None:
            # Go back to where the phrase first came again, and take the next best token there.
            repeated, loops = tokens[again], loops + 1
            del tokens[again:], scores[again:]
            if loops == max_loops:
                break
            stream.reset()
            logits = after(prompt + tokens)
            logits[repeated] = -np.inf
        elif len(tokens) < room:
            logits = after([token])
        else:
            break
    is_speech = all(sum(scores) > score * len(scores) for score in needed)
    is_whole = token == task.end and not loops
    return Decoded(language or ENGLISH, certainty, prompt, tokens, is_speech, is_whole)


def _allowed(task: Transcription, tokens: list[int], logits: Array) -> tuple[Array, Array, int]:
    """The logits of the text, which finish with the end token's; those of the times; the first time's id."""
    first, words = task.first_timestamp, logits[: task.end + 1]
    if not tokens:
        ticks = None if task.latest_first_tick is None else task.latest_first_tick + 1
        return words[:0], logits[first:][:ticks], first
    if tokens[-1] < first:  # within a segment, which ends later than it starts
        earliest = next(token for token in reversed(tokens) if token >= first) + 1
        return words, logits[earliest:], earliest
    if len(tokens) == 1 or tokens[-2] >= first:  # a segment has just started
        return words, logits[:0], first
    return words[-1:], logits[tokens[-1] :], tokens[-1]


def _likeliest(words: Array, times: Array, earliest: int, end: int) -> int:
    """Neighbouring times share their probability, so they compete with the best word all together."""
    if len(words):
        best = int(words.argmax())
        if not len(times) or words[best] >= log_sum(times):
            return end + 1 - len(words) + best
    return earliest + int(times.argmax())


def log_sum(logits: Array) -> float:
    top = float(logits.max())
    return top + math.log(np.exp(logits - top).sum())


def _loop_start(tokens: list[int], least: int) -> int | None:
    """If the tokens end in a loop, where its second round starts. Timed repeats differ, so they are none."""
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        if tokens[-1] == tokens[-1 - period]:
            span = max(LOOP_REPEATS * period, least)
            if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
                return len(tokens) - span + period
    return None
