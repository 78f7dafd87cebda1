"""Find the calls of tools in a reply. The chat template shows how this model writes one."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attn_runtime.errors import AttnError

_ID = re.compile(r',\s*"id"\s*:\s*"\w*"')  # some models make one up for each call, and may leave it out
_EXAMPLE = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}'


def names_of(tools: Any) -> list[str]:
    """Each tool is a JSON Schema of a function, with or without OpenAI's wrapper."""
    if not isinstance(tools, (list, tuple)):
        raise AttnError(f"tools is {tools!r:.60}; expected a list, each like {_EXAMPLE}.")
    names = []
    for number, tool in enumerate(tools, 1):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
            advice = " transformers.utils.get_json_schema makes one of a function." if callable(tool) else ""
            raise AttnError(f"tool {number} is {tool!r:.60}; expected {_EXAMPLE}.{advice}")
        names.append(function["name"])
    return names


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _loose(text: str) -> str:
    """A pattern for the text with any white space, in which models differ from their templates."""
    return r"\s*".join(map(re.escape, _squeezed(text)))


class CallFormat:
    """A call is `opening`, a tool's name, `between`, the arguments as a JSON object, and `closing`."""

    def __init__(self, names: Sequence[str], opening: str, between: str, closing: str) -> None:
        name = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        self._starts = [_squeezed(opening + one + between) for one in names]
        self._start = re.compile(rf"\s*{_loose(opening)}\s*(?:{name})\s*{_loose(between)}")
        self._call = re.compile(rf"({name})\s*{_loose(between)}\s*(?={{)")
        self._closing = _squeezed(_ID.sub("", closing))
        self._words = set(re.findall(r"\w+", opening + self._closing))

    def settled(self, text: str) -> int:
        """How much of a text is sure to come before any call."""
        if found := self._start.search(text):
            return found.start()
        for at in range(len(text)):
            rest = _squeezed(text[at:])
            if any(start.startswith(rest) for start in self._starts):
                return at
        return len(text)

    def split(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The text before the calls, and the calls. They end a reply: one before prose is only quoted."""
        for start in self._start.finditer(text):
            with suppress(ValueError, RecursionError):
                return text[: start.start()], self._calls(text[start.start() :])
        return text, []

    def _calls(self, text: str) -> list[dict[str, Any]]:
        """Raises ValueError unless the text is whole calls and nothing else."""
        calls, at = [], 0
        while found := self._call.search(text, at):
            if not self._words.issuperset(re.findall(r"\w+", _ID.sub("", text[at : found.start()]))):
                raise ValueError
            arguments, at = json.JSONDecoder().raw_decode(text, found.end())
            function = {"name": found[1], "arguments": arguments}
            # Mistral's template wants nine letters and digits.
            calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
        if _squeezed(_ID.sub("", text[at:])) != self._closing:
            raise ValueError
        return calls
