"""Find which control tokens a chat template writes itself, which end a reply, and how it writes a call.

This runs in the sandbox's process. A template may cut, join and encode a message in any way, so a message
cannot be searched for tokens beforehand. Instead the template runs once more, on messages in which the
characters that could complete a token have stand-ins. The tokens that still appear are the template's own.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

from attn_runtime.errors import AttnError

Variables = dict[str, Any]  # the caller's: messages, tools and the template's own switches
Render = Callable[[Variables, bool], str]  # of those, and whether to open a reply after the messages

_ROLES = ("system", "developer", "user", "assistant", "tool")
_STAND_INS = range(0x20000, 0x2A6D7)  # rare ideographs: they are printable and have no case
_METHODS = """
    __contains__ __eq__ __getitem__ __ne__ capitalize casefold count endswith find index lower lstrip
    partition removeprefix removesuffix rfind rindex rpartition rsplit rstrip split startswith strip
    swapcase title upper
"""  # never `format`, which the sandbox has to see
_REPLY = "31415926535"  # no filter changes it


def _split(text: str, tokens: list[str]) -> list[str]:
    """Texts and tokens, alternating. As in a tokenizer, the longest token at a place wins."""
    present = sorted((one for one in tokens if one in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]


def _mapped(change: Callable[[str], str], value: Any) -> Any:
    """With every string changed, however deep it lies."""
    if isinstance(value, dict):
        return {change(key): _mapped(change, one) for key, one in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_mapped(change, one) for one in value)
    return change(value) if isinstance(value, str) else value


def _masker(stand_ins: dict[str, str], tokens: list[str]) -> Callable[[str], str]:
    """Its strings are written with stand-ins, but a template that looks into one finds the real text."""
    hide_all, show = str.maketrans(stand_ins), str.maketrans({new: old for old, new in stand_ins.items()})
    hide_ends = {ord(end): stand_ins[end] for one in tokens for end in (one.strip()[0], one.strip()[-1])}
    lowered = " ".join(tokens).lower()

    class Masked(str):
        def __hash__(self) -> int:
            return hash(real(self))

        def __str__(self) -> str:
            return self

        def replace(self, old: str, new: str, count: Any = -1) -> str:
            if any(one in new for one in tokens):  # the template's own, which must not be masked
                return new.join(self.split(old, count))
            return masked(real(self).replace(real(old), real(new), count))

    def masked(text: str) -> str:
        """A string that is part of a token holds one of its ends, or else lies wholly inside it."""
        return Masked(text.translate(hide_all if text.strip().lower() in lowered else hide_ends))

    def real(text: str) -> str:
        return text.translate(show)

    def on_real_text(method: Any) -> Any:
        return lambda *given, **named: _mapped(masked, method(*_mapped(real, given), **named))

    for name in _METHODS.split():
        setattr(Masked, name, on_real_text(getattr(str, name)))
    return masked


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def pieces_of(
    text: str, render: Callable[[Variables], str], source: str, given: Variables, controls: list[str]
) -> list[str]:
    """The `text` that the variables gave, as texts and the template's own control tokens, alternating."""
    tokens, used = [one for one in controls if one in text], set(text)
    if not tokens:
        return [text]
    spare = (one for one in map(chr, _STAND_INS) if one not in used and _escaped(one) not in text)
    spelled = "".join(tokens)
    stand_ins = {one: next(spare) for one in {*spelled, *spelled.swapcase()} if not one.isspace()}
    masked = dict(zip(given, _mapped(_masker(stand_ins, tokens), list(given.values()))))
    for message, copy in zip(given["messages"], masked["messages"]):
        # A template may make a token of a role that it knows, as in '<|' + role + '|>'.
        role = message["role"]
        if role in _ROLES or (role.isidentifier() and re.search(f"['\"]{role}['\"]", source)):
            copy["role"] = role
    pieces, own = _split(text, tokens), _split(render(masked), controls)
    if own[1::2] == pieces[1::2]:
        return pieces
    originals = {spell(new): spell(old) for old, new in stand_ins.items() for spell in (str, _escaped)}
    stand_in = re.compile("|".join(map(re.escape, originals)))
    return [stand_in.sub(lambda found: originals[found[0]], piece) for piece in own]


def reply_ends(render: Render, given: Variables, controls: list[str]) -> list[str]:
    """The control tokens that come straight after a reply, be it the last message or not."""
    system, user = ({"role": role, "content": "Hello"} for role in ("system", "user"))
    ends = []
    for before, after in product(([], [system]), ([], [user])):
        with suppress(Exception):  # some templates refuse a system message, and some need one
            text = render(
                {**given, "messages": [*before, user, {"role": "assistant", "content": _REPLY}, *after]},
                False,
            )
            gap, *rest = _split(text.partition(_REPLY)[2], controls)
            if not gap.strip():
                ends += rest[:1]
    return ends


def call_format(render: Render, given: Variables, controls: list[str], ends: list[str]) -> list[list[str]]:
    """What a reply has before a tool's name, after that, and after the arguments, split at control tokens."""
    name, arguments = f"f{_REPLY}", {f"a{_REPLY}": 1}
    call = {"type": "function", "id": _REPLY[:9], "function": {"name": name, "arguments": arguments}}
    spoken, called = (
        render(
            {**given, "messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}]},
            False,
        )
        for reply in ({"content": _REPLY}, {"content": "", "tool_calls": [call]})
    )
    start = next((at for at, pair in enumerate(zip(spoken, called)) if pair[0] != pair[1]), 0)
    found = re.match(rf'(.*?){name}(.*?)\{{\s*"a{_REPLY}"\s*:\s*1\s*\}}(.*)', called[start:], re.DOTALL)
    if not found or _REPLY[:9] in found[1] + found[2]:
        raise AttnError(
            "this model's chat template does not write a call as a tool's name and then its arguments in "
            "JSON, so calls cannot be read. Describe the tools in a message, and give a schema."
        )
    opening, between, closing = (_split(one, controls) for one in found.groups())
    end = next((at for at in range(1, len(closing), 2) if closing[at] in ends), len(closing))
    return [opening, between, closing[:end]]
