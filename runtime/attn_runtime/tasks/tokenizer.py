"""Text to token ids, through the checkpoint's own tokenizer."""

from __future__ import annotations

import json
import unicodedata
from typing import Any

import numpy as np

from attn_runtime.arrays import MAX_LINE_CHARACTERS, Arrays
from attn_runtime.errors import AttnError, first_line

TEXT_INPUTS = ("input_ids", "attention_mask")


class Tokenizer:
    def __init__(self, definition: str, normal_form: Any = None) -> None:
        self._normal_form = normal_form
        try:
            import tokenizers
        except ImportError:
            raise AttnError(
                "text input needs the tokenizers package. Run `pip install tokenizers`."
            ) from None
        try:
            # Published tokenizers often pad and cut to a fixed length; both are decided here instead.
            plain = json.dumps({**json.loads(definition), "padding": None, "truncation": None})
            loaded: Any = tokenizers.Tokenizer.from_str(plain)
        except Exception as error:  # tokenizers raises bare Exception
            raise AttnError(f"cannot read the tokenizer: {first_line(error)}. Upgrade tokenizers.") from None
        # tokenizers 1.0 needs Python 3.11, and only it has (and requires) the compile step.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def encode(self, text: str, limit: int, truncate: bool, label: str = "the text") -> Arrays:
        """`input_ids` and `attention_mask`, each [1, tokens]."""
        if not isinstance(text, str):
            raise AttnError(f"{label} is a {type(text).__name__}; expected a string.")
        if len(text) > MAX_LINE_CHARACTERS:
            raise AttnError(
                f"{label} has {len(text)} characters; the limit is {MAX_LINE_CHARACTERS}. Split it."
            )
        if self._normal_form:
            text = unicodedata.normalize(self._normal_form, text)
        ids = list(self._tokenizer.encode(text).ids)
        if len(ids) > limit:
            if not truncate:
                raise AttnError(
                    f"{label} has {len(ids)} tokens; this model takes at most {limit}. Split the text, "
                    "export with a larger --seq-len, or keep only its start with --truncate (truncate=True)."
                )
            ids = [*ids[: limit - 1], ids[-1]]  # the closing special token stays
        return dict(zip(TEXT_INPUTS, (np.array([ids], np.int32), np.ones((1, len(ids)), np.int32))))
