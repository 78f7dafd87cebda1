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
from attn_runtime.device import system
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters.runtimes import release_numbers
from attn_runtime.tasks.unigram import SPACE_MARK, Unigram

TEXT_INPUTS = ("input_ids", "attention_mask")
SEGMENTS = "token_type_ids"

OLDEST_RELEASE = (0, 20)  # earlier ones cannot read merges as pairs, and ignore settings that they lack
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes the visible bytes as in Latin-1, and the others as the characters after it.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)}


class TokenFormat(NamedTuple):
    """How the vocabulary writes its tokens."""

    continuation: str  # what WordPiece puts before a word's later pieces; empty for other models
    is_byte_level: bool
    unknown: str | None
    splits_ideographs: bool  # each is a word of its own
    marks_spaces: bool  # with SPACE_MARK
    has_byte_tokens: bool  # such as <0x0A>, for what no other token spells
    adds_space: bool  # before a text; decoding takes it off again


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


def _token_format(fields: dict[str, Any]) -> TokenFormat:
    model, steps = fields["model"], [*_steps(fields.get("normalizer")), *_steps(fields.get("pre_tokenizer"))]
    continuation, unknown_id = model.get("continuing_subword_prefix") or "", model.get("unk_id")
    return TokenFormat(
        continuation=continuation,
        is_byte_level=any(step["type"] == "ByteLevel" for step in steps),
        unknown=model.get("unk_token") if unknown_id is None else model["vocab"][unknown_id][0],
        splits_ideographs=any(step.get("handle_chinese_chars") for step in steps),
        marks_spaces=any(SPACE_MARK in (step.get("replacement"), step.get("content")) for step in steps),
        has_byte_tokens=bool(model.get("byte_fallback")),
        adds_space=bool(continuation) or any(map(_prepends_space, steps)),
    )


def _prepends_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step.get("add_prefix_space", step.get("prepend_scheme") != "never"))
    return bool(step["type"] == "Prepend")


def _is_unigram_of_words(fields: dict[str, Any]) -> bool:
    """Whether `Unigram` can take over: every word starts with the one space mark that it has."""
    model, steps = fields["model"], _steps(fields.get("pre_tokenizer"))
    if model.get("unk_id") is None or model.get("byte_fallback") or not steps:
        return False
    if any(len(token["content"]) == 1 for token in fields.get("added_tokens", ())):
        return False  # the library would give it the id of that character
    last = steps[-1]
    is_marked = last.get("replacement") == SPACE_MARK and last.get("prepend_scheme", "always") == "always"
    return is_marked and _prepends_space(last) and last.get("split", True)


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise AttnError("text input needs the tokenizers package. Run `pip install tokenizers`.") from None
    if release_numbers(tokenizers.__version__) < OLDEST_RELEASE:
        raise AttnError(
            f"tokenizers is {tokenizers.__version__}; text input needs {'.'.join(map(str, OLDEST_RELEASE))} "
            "or later. Run `pip install --upgrade tokenizers`."
        )
    return tokenizers


def byte_level_bytes(piece: str) -> bytes:
    """An added token may be written as plain text, even in a byte-level vocabulary."""
    return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else piece.encode()


def too_long(label: str, count: int, limit: int) -> AttnError:
    return AttnError(
        f"{label} has {count} tokens; this model takes at most {limit}. Split the text, export with a "
        "larger --seq-len, or keep only its start with --truncate (truncate=True)."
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
        library = _library()
        try:
            loaded = library.Tokenizer.from_str(self._read(definition))
        except Exception as error:  # tokenizers raises bare Exception
            raise AttnError(f"cannot read the tokenizer: {first_line(error)}. Upgrade tokenizers.") from None
        # tokenizers 1.0 needs Python 3.11, and only it has (and requires) the compile step.
        self._is_compiled = hasattr(loaded, "compile")
        self._tokenizer = loaded.compile() if self._is_compiled else loaded
        del loaded
        system.release_free_memory()  # building a large vocabulary leaves tens of megabytes behind

    def _read(self, definition: str) -> str:
        """Note what the library cannot be asked, and return the definition that it gets."""
        fields = json.loads(definition)
        self.token_format, model = _token_format(fields), fields["model"]
        self.added_tokens: list[dict[str, Any]] = fields.get("added_tokens", [])
        self.base_size = len(model["vocab"])  # without the added tokens that extend it
        self._added = {
            one["id"]: b"" if one["special"] else one["content"].encode() for one in self.added_tokens
        }
        # Published tokenizers often pad and cut to a fixed length, and dropout is for training.
        unwanted = [fields.pop(key, None) for key in ("padding", "truncation", "decoder")]
        unwanted.append(model.pop("dropout", None))
        del model  # so that `Unigram` can free it
        self._unigram = Unigram(fields) if _is_unigram_of_words(fields) else None
        return json.dumps(fields) if self._unigram or any(unwanted) else definition

    def encode(
        self, text: str | Sequence[str], limit: int, truncate: bool, label: str = "the text"
    ) -> Arrays:
        """The model's inputs for a text or a pair of texts, each [1, tokens]."""
        texts: Any = text if isinstance(text, (tuple, list)) and len(text) == 2 else [text]
        parts = [self.ids(one, label) for one in texts]
        room, count = self.room(limit, len(parts)), sum(map(len, parts))
        if count > room:
            if not truncate or room < 0:
                raise too_long(label, count + limit - room, limit)
            parts = _shortened(parts, room)
        return self.framed(*parts)

    def ids(self, text: str, label: str = "the text") -> list[int]:
        """Without the special tokens that go around it."""
        require_text(text, label)
        form: Any = self._settings.normal_form
        normal = unicodedata.normalize(form, text) if form else text
        ids = self._tokenizer.encode(normal, add_special_tokens=False).ids
        return self._unigram.merge(ids) if self._unigram else list(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """As the vocabulary writes them; empty for the spare rows of a model's table."""
        return [(self._unigram or self._tokenizer).id_to_token(one) or "" for one in ids]

    def bytes_of(self, token_id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Special tokens add nothing.

        The library's `DecodeStream` cannot serve: it raises if a byte token that is no UTF-8 follows another
        byte token, such as a line end, and sampling may write that.
        """
        form, token_id = self.token_format, int(token_id)
        if token_id in self._added and not (form.marks_spaces and self._added[token_id]):
            return self._added[token_id]
        (piece,) = self.pieces([token_id])
        if form.is_byte_level:
            return byte_level_bytes(piece)
        if form.has_byte_tokens and (byte := _ONE_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if form.continuation and piece:
            return f" {piece}".removeprefix(f" {form.continuation}").encode()
        return (piece.replace(SPACE_MARK, " ") if form.marks_spaces else piece).encode()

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
