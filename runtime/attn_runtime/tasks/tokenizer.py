"""Text to token ids, through the checkpoint's own tokenizer."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from attn_runtime.arrays import MAX_LINE_CHARACTERS, Arrays
from attn_runtime.bundle.task import Text
from attn_runtime.errors import AttnError, first_line

TEXT_INPUTS = ("input_ids", "attention_mask")
SEGMENTS = "token_type_ids"


class Spelling(NamedTuple):
    """How the vocabulary writes its tokens."""

    continuation: str  # what WordPiece puts before a word's later pieces; empty for other models
    is_byte_level: bool
    unknown: str | None
    splits_ideographs: bool  # each is a word of its own


class _Frame(NamedTuple):
    """The special tokens around one text or two."""

    ids: list[list[int]]  # before each text, and after the last
    segments: list[list[int]]  # of those
    text_segments: list[int]


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        return [step for one in component["pretokenizers"] for step in _steps(one)]
    return [component] if component else []


def _portable(fields: dict[str, Any], version: str) -> dict[str, Any]:
    """The definition in the spelling that every release from 0.15 reads, and without its random parts."""
    model, steps = fields["model"], _steps(fields.get("pre_tokenizer"))
    if "merges" in model:
        model["dropout"] = None
        if not any(isinstance(merge, str) or " " in merge[0] + merge[1] for merge in model["merges"]):
            model["merges"] = [" ".join(merge) for merge in model["merges"]]
    for step in steps:
        if step["type"] == "Metaspace":
            step.setdefault("add_prefix_space", step.get("prepend_scheme") != "never")
    # 0.15 would read these two settings and ignore them.
    if version.startswith("0.15.") and (
        model.get("ignore_merges") or any(step.get("split") is False for step in steps)
    ):
        raise ValueError("it has settings that came with version 0.19")
    # Published tokenizers often pad and cut to a fixed length; both are decided here instead.
    return {**fields, "padding": None, "truncation": None, "decoder": None}


def _spelling(fields: dict[str, Any]) -> Spelling:
    model = fields["model"]
    unknown = model.get("unk_token") if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(fields.get("pre_tokenizer")))
    splits = bool((fields.get("normalizer") or {}).get("handle_chinese_chars"))
    return Spelling(model.get("continuing_subword_prefix") or "", is_byte_level, unknown, splits)


def require_text(text: Any, label: str) -> None:
    if not isinstance(text, str):
        advice = " Decode it first." if isinstance(text, bytes) else ""
        raise AttnError(f"{label} is a {type(text).__name__}; expected a string.{advice}")
    if len(text) > MAX_LINE_CHARACTERS:
        raise AttnError(f"{label} has {len(text)} characters; the limit is {MAX_LINE_CHARACTERS}. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AttnError(
            f"{label} has the lone surrogate {text[error.start]!a} at character {error.start}, as bytes that "
            "are not UTF-8 leave behind; expected Unicode text. Convert it from its real encoding."
        ) from None


def _shortened(parts: list[list[int]], room: int) -> list[list[int]]:
    """Cut the longer text first, as transformers does."""
    if len(parts) == 1:
        return [parts[0][:room]]
    short, long = sorted((0, 1), key=lambda index: len(parts[index]))
    kept = {short: min(len(parts[short]), room // 2)}
    kept[long] = room - kept[short]
    return [part[: kept[index]] for index, part in enumerate(parts)]


class Tokenizer:
    def __init__(self, definition: str, settings: Text | None = None, segments: bool = False) -> None:
        """`segments` is whether the model takes `token_type_ids`."""
        self._settings, self._segments = settings or Text(), segments
        try:
            import tokenizers
        except ImportError:
            raise AttnError(
                "text input needs the tokenizers package. Run `pip install tokenizers`."
            ) from None
        try:
            fields = _portable(json.loads(definition), tokenizers.__version__)
            self.spelling, plain = _spelling(fields), json.dumps(fields)
            del fields  # a large vocabulary should not be in memory three times
            loaded: Any = tokenizers.Tokenizer.from_str(plain)
        except Exception as error:  # tokenizers raises bare Exception
            raise AttnError(f"cannot read the tokenizer: {first_line(error)}. Upgrade tokenizers.") from None
        # tokenizers 1.0 needs Python 3.11, and only it has (and requires) the compile step.
        self._is_compiled = hasattr(loaded, "compile")
        self._tokenizer = loaded.compile() if self._is_compiled else loaded

    def encode(
        self, text: str | Sequence[str], limit: int, truncate: bool, label: str = "the text"
    ) -> Arrays:
        """The model's inputs for a text or a pair of texts, each [1, tokens]."""
        texts: Any = text if isinstance(text, (tuple, list)) and len(text) == 2 else [text]
        parts = [self.ids(one, label) for one in texts]
        room, count = self.room(limit, len(parts)), sum(map(len, parts))
        if count > room:
            if not truncate or room < 0:
                raise AttnError(
                    f"{label} has {count + limit - room} tokens; this model takes at most {limit}. Split the "
                    "text, export with a larger --seq-len, or keep only its start with --truncate "
                    "(truncate=True)."
                )
            parts = _shortened(parts, room)
        return self.framed(*parts)

    def ids(self, text: str, label: str = "the text") -> list[int]:
        """Without the special tokens that go around it."""
        require_text(text, label)
        form: Any = self._settings.normal_form
        normal = unicodedata.normalize(form, text) if form else text
        return list(self._tokenizer.encode(normal, add_special_tokens=False).ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._tokenizer.id_to_token(one) for one in ids]

    def room(self, limit: int, texts: int = 1) -> int:
        """How many of `limit` tokens are left for the texts."""
        return limit - sum(map(len, self._frame(texts).ids))

    def framed(self, *parts: list[int]) -> Arrays:
        """The model's inputs for the ids of one text or two."""
        frame = self._frame(len(parts))
        ids, segments = list(frame.ids[0]), list(frame.segments[0])
        for index, part in enumerate(parts):
            ids += part + frame.ids[index + 1]
            segments += [frame.text_segments[index]] * len(part) + frame.segments[index + 1]
        arrays = dict(zip(TEXT_INPUTS, (np.array([ids], np.int32), np.ones((1, len(ids)), np.int32))))
        return {**arrays, SEGMENTS: np.array([segments], np.int32)} if self._segments else arrays

    def last_text_at(self, *parts: list[int]) -> slice:
        """Where `framed` puts the last of these."""
        start = sum(map(len, (*self._frame(len(parts)).ids[:-1], *parts[:-1])))
        return slice(start, start + len(parts[-1]))

    def closing_id(self) -> int | None:
        return next(iter(self._single.ids[-1]), None)

    def _frame(self, texts: int) -> _Frame:
        if texts == 2 and self._settings.pairs == "refused":
            raise AttnError(
                "got a pair of texts; this bundle takes one text at a time. For pairs, export a reranker or "
                "another classifier of pairs, again if the bundle has format version 1."
            )
        return self._single if texts == 1 else self._pair

    @cached_property
    def _single(self) -> _Frame:
        return self._frame_of(self._tokenizer.encode("a"), 1)

    @cached_property
    def _pair(self) -> _Frame:
        encode = self._tokenizer.encode
        return self._frame_of(encode(("a", "a")) if self._is_compiled else encode("a", "a"), 2)

    def _frame_of(self, encoding: Any, texts: int) -> _Frame:
        """Read the frame off an example, which works for every kind of post-processor."""
        probe, ids, segments = self.ids("a"), list(encoding.ids), list(encoding.type_ids)
        frame, at = _Frame([], [], []), 0
        for _ in range(texts):
            start = next(one for one in range(at, len(ids)) if ids[one : one + len(probe)] == probe)
            frame.ids.append(ids[at:start])
            frame.segments.append(segments[at:start])
            frame.text_segments.append(segments[start])
            at = start + len(probe)
        return _Frame([*frame.ids, ids[at:]], [*frame.segments, segments[at:]], frame.text_segments)
