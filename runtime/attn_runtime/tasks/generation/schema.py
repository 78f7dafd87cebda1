"""Keep a text to a JSON Schema. At each step, llguidance says which tokens can still lead to a match."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError, first_line
from attn_runtime.tasks.tokenizer import Tokenizer

# A small model that may write any white space often writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CHOICES = {"anyOf", "oneOf", "$ref"}
_KINDS = {*_CHOICES, "allOf", "const", "enum", "items", "properties", "type"}


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, unless it says so. A model would add them for ever.

    Parts that are combined with others stay open, as each may list only some.
    """
    if isinstance(schema, (list, tuple)):
        return list(map(_closed, schema))
    if not isinstance(schema, Mapping):
        return schema
    is_combined = "allOf" in schema or ("properties" in schema and not _CHOICES.isdisjoint(schema))
    own = dict(schema)
    for key in (
        () if is_combined else own.keys() & {*_CHOICES, "items", "prefixItems", "additionalProperties"}
    ):
        own[key] = _closed(own[key])
    for key in own.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(own[key], Mapping) and (key == "properties" or "allOf" not in str(schema)):
            own[key] = {name: _closed(one) for name, one in own[key].items()}
    names = own.get("properties")
    if (
        isinstance(names, Mapping)
        and not is_combined
        and all(name in names for name in own.get("required", ()))
    ):
        own.setdefault("additionalProperties", False)
    return own


class _Tokens:
    """A vocabulary as llguidance reads it. It has one more token than the model, which stands for the end."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        written = [*map(tokenizer.bytes_of, range(size)), b""]
        self.eos_token_id, self._tokenizer = size, tokenizer
        self.special_token_ids = [token for token, text in enumerate(written) if not text]
        self.tokens = [text or b"<%d>" % token for token, text in enumerate(written)]
        self._by_byte = {text[0]: token for token, text in enumerate(written) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for a part that the schema dictates. A tokenizer may put a space before a text."""
        for prefix in ("", "\n"):
            ids = self._tokenizer.ids(prefix + text.decode(errors="replace"))
            for start in range(min(len(ids), 3)):
                parts = list(map(self._tokenizer.bytes_of, ids[start:]))
                if all(parts) and b"".join(parts) == text:
                    return ids[start:]
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]


class Vocabulary:
    """It takes a moment to build, and serves any number of schemas."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        try:
            import llguidance
        except ImportError:
            raise AttnError("a schema needs the llguidance package. Run `pip install llguidance`.") from None
        self._matcher, self._size = llguidance.LLMatcher, size
        self._tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(tokenizer, size)))

    def constraint(self, schema: Any, stop_tokens: Collection[int]) -> Constraint:
        if not isinstance(schema, Mapping):
            raise AttnError(f'schema is {schema!r:.60}; expected a dict, such as {{"type": "object"}}.')
        if schema and _KINDS.isdisjoint(schema):  # it would allow any JSON
            raise AttnError(
                f"the schema has the keys {list(schema)!r:.80}; expected a JSON Schema, such as "
                '{"type": "object", "properties": {...}}, with no wrapper around it.'
            )
        try:
            grammar = self._matcher.grammar_from_json_schema(_closed(schema), overrides=_LAYOUT)  # type: ignore[arg-type]
            matcher = self._matcher(self._tokens, grammar, log_level=0)
            if matcher.is_error() or matcher.get_grammar_warnings():  # of a keyword that it would ignore
                raise ValueError(matcher.get_error() or matcher.get_grammar_warnings()[0])
        except (TypeError, ValueError) as error:
            raise AttnError(
                f"the schema cannot be used: {first_line(error)}. Simplify or correct it."
            ) from None
        return Constraint(matcher, self._size, list(stop_tokens))


class Constraint:
    def __init__(self, matcher: Any, size: int, stop_tokens: list[int]) -> None:
        self._matcher, self._size, self._stop_tokens = matcher, size, stop_tokens

    @property
    def is_complete(self) -> bool:
        """Whether nothing can follow."""
        return bool(self._matcher.is_stopped())

    def masked(self, logits: Array) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        allowed[self._stop_tokens] = self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            raise self._dead_end()
        return np.where(allowed, logits, -np.inf)

    def add(self, token: int) -> None:
        if token not in self._stop_tokens and not self._matcher.consume_token(token):
            raise self._dead_end()

    def _dead_end(self) -> AttnError:
        cause = first_line(ValueError(self._matcher.get_error() or "no token fits it"))
        return AttnError(f"the text cannot follow the schema from here: {cause}. Simplify the schema.")
