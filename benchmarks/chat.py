"""What drafts and kept caches gain in a chat with SmolLM2, through `generate`."""

import statistics
import time
from typing import Any

import attn_export
import attn_runtime
from attn_runtime.console import captured
from attn_runtime.interpreters.runtimes import FOR_FORMAT
from benchmarks.corpus import sentences
from benchmarks.streams import SMOLLM
from benchmarks.tables import Row
from benchmarks.workloads import Workload

TOKENS, TURNS, TALKS, PASSAGE_SENTENCES = 96, 5, 4, 8
QUESTIONS = (
    "What does this passage say?",
    "Which rules does the passage state?",
    "What is the passage about? Explain it.",
    "What must one do, according to the passage?",
)
OPEN = (
    "Write a short story about a lighthouse keeper.",
    "How do I get better at chess?",
    "Explain why the sky is blue.",
    "Suggest a dinner for four people on a cold evening.",
)


def _user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def _passages() -> list[str]:
    prose, step = sentences(), 50 * PASSAGE_SENTENCES
    return [" ".join(prose[at : at + PASSAGE_SENTENCES]) for at in range(0, step * len(QUESTIONS), step)]


def _rates(model: Any, prompts: list[str]) -> tuple[float, float]:
    """Tokens a second after the first, with drafts and without, in turns."""
    tokens, seconds = {True: 0, False: 0}, {True: 0.0, False: 0.0}
    for prompt in prompts:
        for drafts in (True, False, False, True):
            completion = model.generate([_user(prompt)], max_tokens=TOKENS, drafts=drafts)
            next(completion)
            first, began = len(completion.tokens), time.perf_counter()
            list(completion)
            seconds[drafts] += time.perf_counter() - began
            tokens[drafts] += len(completion.tokens) - first
    return tokens[True] / seconds[True], tokens[False] / seconds[False]


def _turn(model: Any, messages: list[dict[str, str]]) -> float:
    """Adds the reply to the messages, and returns the milliseconds to its first token."""
    began = time.perf_counter()
    completion = model.generate(messages, max_tokens=TOKENS // 2)
    reply, waited = next(completion), time.perf_counter() - began
    messages.append({"role": "assistant", "content": reply + "".join(completion)})
    return 1e3 * waited


def _first_tokens(model: Any) -> tuple[float, float]:
    """Of a fifth turn, and of a first turn with the same words and a system prompt that is not cached."""
    waits = []
    for talk in range(TALKS):
        messages = [{"role": "system", "content": f"{talk}. You are a helpful assistant."}]
        last = _user(OPEN[talk])
        for turn in range(1, TURNS):
            messages.append(_user(OPEN[(talk + turn) % len(OPEN)]))
            _turn(model, messages)
        other = {"role": "system", "content": f"{talk + TALKS}. You are a helpful assistant."}
        waits.append((_turn(model, [*messages, last]), _turn(model, [other, last])))
    fifth, first = map(statistics.median, zip(*waits, strict=True))
    return fifth, first


def chat() -> list[Row]:
    rows = []
    for format in FOR_FORMAT:
        if not (path := Workload("SmolLM2", SMOLLM).folder / f"{format}-int8").exists():
            with captured(1, 2):
                attn_export.export(SMOLLM, format=format, precision="int8", out=path)
        model = attn_runtime.load(path, threads=1)
        asked = [f"{passage}\n\n{question}" for passage, question in zip(_passages(), QUESTIONS, strict=True)]
        figures = (*_rates(model, asked), *_rates(model, list(OPEN)), *_first_tokens(model))
        names = ("passage", "passage_no_drafts", "open", "open_no_drafts", "fifth_turn_ms", "first_turn_ms")
        rows.append({"runtime": model.runtime, **dict(zip(names, figures, strict=True))})
    return rows
