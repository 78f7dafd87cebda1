"""A checkpoint's tokenizer, and lines of text as samples."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

import numpy as np

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.arrays import MAX_LINE_CHARACTERS, Arrays
from attn_runtime.errors import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer


def tokenizer_of(checkpoint: Checkpoint) -> str | None:
    """The contents of tokenizer.json, built from vocab.txt for checkpoints that predate that file."""
    definition = checkpoint.json("tokenizer.json")
    if definition is None and (checkpoint.folder / "vocab.txt").is_file():
        definition = _word_piece(checkpoint)
    return definition and json.dumps(definition, separators=(",", ":"), ensure_ascii=False)


def _word_piece(checkpoint: Checkpoint) -> dict[str, object]:
    config = checkpoint.json("tokenizer_config.json") or {}
    if "Japanese" in config.get("tokenizer_class", "") or checkpoint.json("added_tokens.json"):
        raise checkpoint.unsupported(
            "a tokenizer that vocab.txt does not fully describe", "tokenizer.json is"
        )
    words = (checkpoint.folder / "vocab.txt").read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    ids = {word: index for index, word in enumerate(words)}
    special = [word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in ids]
    if not {"[UNK]", "[CLS]", "[SEP]"} <= set(special):
        raise AttnError(f"{checkpoint.name}: vocab.txt lacks [UNK], [CLS] or [SEP]. Add the tokenizer.json.")
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[word], "content": word, "special": True, **plain} for word in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", ids["[CLS]"]],
            "sep": ["[SEP]", ids["[SEP]"]],
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def one_per_line(definition: str, length: int, lines: Iterable[str], notes: list[str]) -> Iterator[Arrays]:
    tokenizer, cut = Tokenizer(definition), 0
    for line in lines:
        cut += tokenizer.encode(line, MAX_LINE_CHARACTERS, truncate=True)["input_ids"].shape[1] > length
        yield tokenizer.encode(line, length, truncate=True)
    if cut:
        notes.append(f"{cut} line(s) of the data had over {length} tokens; only their starts were used.")


def packed(definition: str, length: int, lines: Iterable[str], notes: list[str]) -> Iterator[Arrays]:
    """Running text in windows of exactly `length` tokens, for a layer that has no padding mask."""
    tokenizer, room, windows = Tokenizer(definition), max(length - 2, 1), 0
    waiting: list[int] = []
    for line in lines:
        first, *ids, last = tokenizer.encode(line, MAX_LINE_CHARACTERS, truncate=True)["input_ids"][0]
        waiting += ids
        whole = len(waiting) // room * room
        for start in range(0, whole, room):
            window = np.array([[first, *waiting[start : start + room], last][:length]], np.int32)
            windows += 1
            yield {"input_ids": window, "attention_mask": np.ones_like(window)}
        del waiting[:whole]
    notes.append(
        f"The text was joined into {windows} sample(s) of {length} tokens, as there is no --padding-mask."
    )
