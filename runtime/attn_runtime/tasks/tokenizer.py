"""Text to token ids and back, through the checkpoint's own tokenizer."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from attn_runtime.arrays import MAX_LINE_CHARACTERS, Arrays
from attn_runtime.bundle.generation import Prompts
from attn_runtime.bundle.task import Text
from attn_runtime.errors import AttnError, first_line

TEXT_INPUTS = ("input_ids", "attention_mask")
SEGMENTS = "token_type_ids"

_SPACE = "\u2581"
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes the visible bytes as in Latin-1, and the others as the characters after it.
_HIDDEN = [*range(33), *range(127, 161), 173]
_UNHIDE = dict(enumerate(_HIDDEN, 256))


class TokenFormat(NamedTuple):
    """How the vocabulary writes its tokens."""

    continuation: str  # what WordPiece puts before a word's later pieces; empty for other models
    is_byte_level: bool
    unknown: str | None
    splits_ideographs: bool  # each is a word of its own
    space: str = ""  # what SentencePiece writes for one; empty for other models
    has_byte_tokens: bool = False  # such as <0x0A>, for what no other token spells
    adds_space: bool = False  # before a text; decoding takes it off again


class _Frame(NamedTuple):
    """The special tokens around one text or two."""

    ids: list[list[int]]  # before each text, and after the last
    segments: list[list[int]]  # of those
    text_segments: list[int]


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        inner = component.get("pretokenizers") or component.get("normalizers") or ()
        return [step for one in inner for step in _steps(one)]
    return [component] if component else []


def _without_metaspace(fields: dict[str, Any]) -> tuple[str, ...] | None:
    """Respell a Metaspace that does not split, which 0.15 lacks, as a normalizer.

    A normalizer cannot tell a text's start from the end of an added token. So if only the start gets a
    space, the caller adds it: this returns the beginnings that need none.
    """
    step, added = fields.get("pre_tokenizer") or {}, fields.get("added_tokens", ())
    if step.get("split") is not False or fields.get("normalizer") or any(one["normalized"] for one in added):
        return None
    mark, scheme = step["replacement"], step.get("prepend_scheme", "always")
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": mark}]
    if scheme == "always":
        steps.append({"type": "Prepend", "prepend": mark})
        steps.append({"type": "Replace", "pattern": {"Regex": rf"\A{mark}{mark}"}, "content": mark})
    fields.update(pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps})
    return (" ", mark, *(one["content"] for one in added)) if scheme == "first" else None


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


def _spelling(fields: dict[str, Any]) -> TokenFormat:
    model = fields["model"]
    unknown = model.get("unk_token") if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(fields.get("pre_tokenizer")))
    splits = any(step.get("handle_chinese_chars") for step in _steps(fields.get("normalizer")))
    continuation = model.get("continuing_subword_prefix") or ""
    steps = [*_steps(fields.get("normalizer")), *_steps(fields.get("pre_tokenizer"))]
    marks = [step for step in steps if _SPACE in (step.get("replacement"), step.get("content"))]
    adds_space = any(step["type"] == "Prepend" for step in steps) or any(
        step["type"] == "Metaspace" and step.get("add_prefix_space", step.get("prepend_scheme") != "never")
        for step in steps
    )
    return TokenFormat(
        continuation,
        is_byte_level,
        unknown,
        splits,
        space=_SPACE * bool(marks),
        has_byte_tokens=bool(model.get("byte_fallback")),
        adds_space=adds_space or bool(continuation),
    )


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
        self.definition = definition if isinstance(settings, Prompts) else ""  # only chat reads it again
        try:
            import tokenizers
        except ImportError:
            raise AttnError(
                "text input needs the tokenizers package. Run `pip install tokenizers`."
            ) from None
        try:
            fields, version = json.loads(definition), tokenizers.__version__
            self.token_format = _spelling(fields)
            self._spaceless_starts = _without_metaspace(fields) if version.startswith("0.15.") else None
            self.added_tokens: list[dict[str, Any]] = fields.get("added_tokens", [])
            self.base_size = len(fields["model"]["vocab"])  # without the added tokens that extend it
            self._added = {
                one["id"]: b"" if one["special"] else one["content"].encode() for one in self.added_tokens
            }
            plain = json.dumps(_portable(fields, version))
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
        if normal and self._spaceless_starts and not normal.startswith(self._spaceless_starts):
            normal = f" {normal}"
        return list(self._tokenizer.encode(normal, add_special_tokens=False).ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self._tokenizer.id_to_token(one) for one in ids]

    def bytes_of(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Special tokens add nothing."""
        spelling, token_id = self.token_format, int(token_id)
        if token_id in self._added and not (spelling.space and self._added[token_id]):
            return self._added[token_id]
        # A model's table may have more rows than there are tokens.
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if spelling.is_byte_level:
            return piece.translate(_UNHIDE).encode("latin-1", "replace")
        if spelling.has_byte_tokens and (byte := _ONE_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if spelling.continuation and piece:
            return f" {piece}".removeprefix(f" {spelling.continuation}").encode()
        return (piece.replace(spelling.space, " ") if spelling.space else piece).encode()

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these tokens, with U+FFFD for bytes that are no character."""
        text = b"".join(map(self.bytes_of, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.token_format.adds_space else text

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

    def opening_ids(self) -> list[int]:
        """The special tokens that go before a text."""
        return list(self._single.ids[0])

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
        probe = list(self._tokenizer.encode("a", add_special_tokens=False).ids)
        ids, segments = list(encoding.ids), list(encoding.type_ids)
        frame, at = _Frame([], [], []), 0
        for _ in range(texts):
            start = next(one for one in range(at, len(ids)) if ids[one : one + len(probe)] == probe)
            frame.ids.append(ids[at:start])
            frame.segments.append(segments[at:start])
            frame.text_segments.append(segments[start])
            at = start + len(probe)
        return _Frame([*frame.ids, ids[at:]], [*frame.segments, segments[at:]], frame.text_segments)
