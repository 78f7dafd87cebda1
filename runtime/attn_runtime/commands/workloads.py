"""A typical call of each task, for `bench` and `tune`. It is the same work whatever the model answers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attn_runtime.bundle.generation import Generation
from attn_runtime.bundle.task import Images, Text
from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.model import Model
from attn_runtime.streams.stream import Stream
from attn_runtime.tasks import images
from attn_runtime.tasks.items import token_limit
from attn_runtime.tasks.speech import decoding, spectrogram

SENTENCE = "The train to the coast left late this morning because of heavy rain."
TEXTS = {"a sentence": SENTENCE, "a paragraph": " ".join([SENTENCE] * 8)}
QUESTION = "Why?"  # short, so that it fits any model beside its text
PHOTOGRAPH = (1920, 1080)
PROMPT_TOKENS, REPLY_TOKENS, NEXT_TOKEN = 128, 16, "each later token"
CLIP_SECONDS, CLIP_TOKENS = 5, 20  # about what is said in that time, with its timestamps
_RESULTS = {
    "embed": "embedding",
    "classify": "label",
    "rerank": "score",
    "entities": "entities",
    "answer": "answer",
}

Call = Callable[[], object]


class Workload(NamedTuple):
    what: str
    start: Callable[[], Call]  # does what comes before the wait, and returns the call to time
    units: int = 1  # how many such waits that call is


def of(model: Model, scratch: Path) -> list[Workload]:
    task, settings = model.task, model.task.preprocessor
    if isinstance(task, Transcription) and isinstance(settings, Speech):
        return [_clip(model, task, settings)]
    if isinstance(task, Generation) and isinstance(settings, Text):
        return _reply(model)
    if isinstance(settings, Text):
        return [_text(model, settings, name, text) for name, text in TEXTS.items()]
    if isinstance(settings, Images) and settings.low:
        return [_photograph(model, settings, scratch / "photograph.jpg")]
    return []


def _timed(what: str, call: Call) -> Workload:
    return Workload(what, lambda: call)


def _text(model: Model, settings: Text, name: str, text: str) -> Workload:
    method, limit = next(iter(model.methods), ""), token_limit(model.signature)
    item = (QUESTION, text) if settings.pairs == "expected" else text
    calls: dict[str, Call] = {
        "embed": partial(model.embed, [item], truncate=True),
        "classify": partial(model.classify, [item], truncate=True),
        "rerank": partial(model.rerank, QUESTION, [text], truncate=True),
        "answer": partial(model.answer, QUESTION, text),
    }
    if settings.scheme == "tokenizers":  # TextVectorization cannot say where its tokens are
        calls["entities"] = partial(model.entities, text)
    if method in calls:
        return _timed(f"{name} to its {_RESULTS[method]}", calls[method])
    return _timed(f"{name} to its outputs", lambda: model.run(model.tokenizer.encode(item, limit, True)))


def _photograph(model: Model, settings: Images, path: Path) -> Workload:
    spec, method = model.signature.inputs[0], next(iter(model.methods), "")
    width, height = PHOTOGRAPH if settings.resize else images.size_of(settings, spec)[1::-1]
    # Enlarged noise takes about as many bytes, and as long to decode, as a photograph.
    noise = np.random.default_rng(0).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    images.pillow().fromarray(noise).resize((width, height)).save(path)
    name = f"a {width} x {height} JPEG"
    if method in ("embed", "classify"):
        return _timed(f"{name} to its {_RESULTS[method]}", partial(getattr(model, method), [path]))
    return _timed(f"{name} to its outputs", lambda: model.run(images.prepare(settings, spec, path, name)))


def _write(stream: Stream, name: str, ids: Any, count: int) -> None:
    """Greedily, and past any stop token."""
    for _ in range(count):
        logits = next(iter(stream.advance({name: np.array([ids], np.int32)}).values()))
        ids = [logits[0, -1].argmax()]


def _reply(model: Model) -> list[Workload]:
    name, context = model.signature.inputs[0].name, model.signature.lengths[-1]
    length = min(PROMPT_TOKENS, context // 2)
    count = min(REPLY_TOKENS, context - length)

    def prompted() -> Stream:
        ids = model.tokenizer.encode(TEXTS["a paragraph"], context, True)[name][0]
        stream = model.stream()
        _write(stream, name, np.resize(ids, length), 1)
        return stream

    return [
        _timed(f"the first token after a prompt of {length}", prompted),
        Workload(NEXT_TOKEN, lambda: partial(_write, prompted(), name, [0], count), count),
    ]


def _clip(model: Model, task: Transcription, settings: Speech) -> Workload:
    length = min(CLIP_SECONDS * settings.sample_rate, settings.window)
    samples = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32)
    count = min(CLIP_TOKENS, model.signature.lengths[-1])

    def transcribe() -> None:
        stream = model.stream({decoding.FEATURES: spectrogram.log_mel(settings, samples)[None]})
        _write(stream, decoding.TOKENS, [task.start], count)

    return _timed(f"a clip of {length / settings.sample_rate:g} s to its text of {count} tokens", transcribe)
