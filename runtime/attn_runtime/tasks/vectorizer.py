"""Text to the ids that a Keras TextVectorization layer gives, without TensorFlow."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError, first_line
from attn_runtime.tasks.tokenizer import require_text, too_long

PADDING, UNKNOWN = 0, 1
# Unless it is told the encoding, TensorFlow knows only ASCII's spaces and cases.
_WORD = re.compile(r"\S+", re.ASCII)
_ASCII_CASES = {
    "lower": str.maketrans(string.ascii_uppercase, string.ascii_lowercase),
    "upper": str.maketrans(string.ascii_lowercase, string.ascii_uppercase),
}


def _replace_all(pattern: re.Pattern[str], by: str, text: str) -> str:
    """As RE2 does it: unlike `re.sub`, it ignores an empty match where the last match ended."""
    pieces: list[str] = []
    copied, start = 0, 0
    while start <= len(text) and (match := pattern.search(text, start)):
        if match[0] or not pieces or match.start() > copied:
            pieces += [text[copied : match.start()], match.expand(by) if "\\" in by else by]
            copied = start = match.end()
        else:
            start += 1
    return "".join(pieces) + text[copied:]


def _action(step: dict[str, Any]) -> Callable[[str], str]:
    kind = step["kind"]
    if kind == "replace":
        pattern = re.compile(step["pattern"], re.ASCII)
        if step["all"]:
            return partial(_replace_all, pattern, step["by"])
        return partial(pattern.sub, step["by"], count=1)
    if kind == "wrap":
        return lambda text: f"{step['before']}{text}{step['after']}"
    if kind == "strip":
        return lambda text: text.strip(string.whitespace)
    table = _ASCII_CASES[kind]
    if step["unicode"]:
        return str.lower if kind == "lower" else str.upper
    return lambda text: text.translate(table)


class Vectorizer:
    def __init__(self, definition: str) -> None:
        try:
            settings = json.loads(definition)
            self._input, self._widths = settings["input"], settings["ngrams"]
            self._cut_at, self._pad_to = settings["cut_at"], settings["pad_to"]
            self._steps = [_action(step) for step in settings["steps"]]
            splits: dict[str, Callable[[str], list[str]]] = {"whitespace": _WORD.findall, "character": list}
            self._split = splits[settings["split"]]
            self._ids = {token: index for index, token in enumerate(settings["vocabulary"])}
        except (KeyError, TypeError, ValueError, re.error) as error:
            raise AttnError(
                f"cannot read the vocabulary: {first_line(error)}. Upgrade attn-runtime."
            ) from None

    def ids(self, text: str) -> list[int]:
        """Cut where the layer cuts, and not padded."""
        for step in self._steps:
            text = step(text)
        words = self._split(text)
        tokens = [
            " ".join(words[start : start + width])
            for width in self._widths
            for start in range(len(words) - width + 1)
        ]
        return [self._ids.get(token, UNKNOWN) for token in tokens[: self._cut_at]]

    def encode(self, text: Any, limit: int, truncate: bool, label: str = "the text") -> Arrays:
        """The model's input of ids, [1, tokens]."""
        require_text(text, label)
        ids = self.ids(text)
        if len(ids) > limit and not truncate:
            raise too_long(label, len(ids), limit)
        ids = ids[:limit]
        return {self._input: np.array([ids + [PADDING] * ((self._pad_to or 1) - len(ids))], np.int32)}
