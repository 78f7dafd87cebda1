"""What drafts and kept caches gain in a chat with SmolLM2, through `generate`."""

import statistics
import time
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import attn_runtime
from benchmarks.corpus import sentences
from benchmarks.decoders import MODELS, exported, files_of
from benchmarks.decoding_worker import LlamaCpp
from benchmarks.tables import Row

TOKENS, TURNS, TALKS, PASSAGE_SENTENCES = 96, 5, 4, 8
CHATML = (  # what the checkpoints' template makes of one message
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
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
        for drafts in (True, False):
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


def _peer_rate(path: Path, prompts: list[str], ours: Any) -> float:
    """llama.cpp's best, with flash attention and without, and with its own drafts from the prompt."""
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    rates = []
    for flash, guesses in ((False, 0), (True, 0), (False, 3), (True, 3)):
        drafter = LlamaPromptLookupDecoding(3, guesses) if guesses else None
        model, tokens, seconds = LlamaCpp(path, 1, flash, draft_model=drafter).model, 0, 0.0
        for prompt in prompts:
            ids, end = ours.tokenizer.ids(CHATML.format(prompt)), ours.tokenizer.ids("<|im_end|>")
            written = model.generate(ids, temp=0)
            next(written)
            began = time.perf_counter()
            tokens += sum(1 for _ in takewhile(lambda one: [one] != end, islice(written, TOKENS - 1)))  # noqa: B023
            seconds += time.perf_counter() - began
        rates.append(tokens / seconds)
    return max(rates)


def chat() -> list[Row]:
    from benchmarks import llama_peer

    rows = []
    asked = [f"{passage}\n\n{question}" for passage, question in zip(_passages(), QUESTIONS, strict=True)]
    names = ("passage", "passage_no_drafts", "open", "open_no_drafts", "fifth_turn_ms", "first_turn_ms")
    for workload in MODELS:
        for format, precision in files_of(workload):
            model = attn_runtime.load(exported(workload, format, precision)[0], threads=1)
            figures = (*_rates(model, asked), *_rates(model, list(OPEN)), *_first_tokens(model))
            rows.append(
                {
                    "model": workload.name,
                    "file": f"{format} {precision}",
                    **dict(zip(names, figures, strict=True)),
                }
            )
        peer = llama_peer.converted(workload.source, "Q8_0", workload.folder)
        rows.append(
            {"model": workload.name, "file": "llama.cpp Q8_0", "passage": _peer_rate(peer, asked, model)}
        )
    return rows
