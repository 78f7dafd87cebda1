"""Messages to the ids of a prompt, through the checkpoint's template."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from attn_runtime.bundle.generation import Prompts
from attn_runtime.bundle.task import Preprocessor
from attn_runtime.errors import AttnError
from attn_runtime.tasks.generation.controls import ControlTokens
from attn_runtime.tasks.generation.renderer import Renderer
from attn_runtime.tasks.generation.tools import CallFormat, names_of
from attn_runtime.tasks.tokenizer import Tokenizer, require_text

Messages = Sequence[Mapping[str, Any]]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


class ChatOptions(NamedTuple):
    tools: Any = None
    template_options: Any = None
    continue_final_message: bool = False


class Encoded(NamedTuple):
    ids: list[int]  # up to where the assistant's reply starts
    ends: list[int]  # those that end the reply
    calls: CallFormat | None = None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"


def _text_of(content: Any, label: str) -> str:
    """A list of parts is their texts, one after another."""
    if isinstance(content, (list, tuple)):
        for part in content:
            if not _is_text_part(part):
                raise AttnError(
                    f'{label} has the part {part!r:.60}; expected {{"type": "text", "text": ...}}, as this '
                    "model reads only text."
                )
            require_text(part.get("text"), f"a part of {label}")
        content = "".join(part["text"] for part in content)
    require_text(content, label)
    return str(content)


def _in_plain_form(given: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a message has the key `tool_calls`, and not whether it has calls."""
    message = {key: value for key, value in given.items() if value or key != "tool_calls"}
    content = message.get("content")
    if "tool_calls" in message and content is None:
        message["content"] = ""
    elif message.get("role") == "tool" and "content" in message and not isinstance(content, str):
        parts = content if isinstance(content, list) else []
        if not parts or not all(map(_is_text_part, parts)):
            with suppress(TypeError, ValueError):  # which the check of its content then explains
                message["content"] = json.dumps(content, ensure_ascii=False)
    return message


def _checked(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise AttnError(f"the prompt is {messages!r:.60}; expected a string, or messages such as {_EXAMPLE}.")
    checked = []
    for number, message in enumerate(messages, 1):
        message = _in_plain_form(message) if isinstance(message, Mapping) else message
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise AttnError(
                f"message {number} is {message!r:.60}; expected a role and a content, as in {_EXAMPLE}."
            )
        require_text(message["role"], f"the role of message {number}")
        checked.append(
            {**message, "content": _text_of(message["content"], f"the content of message {number}")}
        )
    return checked


def request_for(
    settings: Prompts, messages: Messages, controls: list[str], options: ChatOptions
) -> dict[str, Any]:
    """What the sandbox needs to render the prompt."""
    switches = {} if options.template_options is None else options.template_options
    if not (isinstance(switches, Mapping) and all(isinstance(name, str) for name in switches)):
        raise AttnError(f"template_options is {switches!r:.60}; expected a dict of the template's variables.")
    return {
        "source": settings.chat_template,
        "given": {"messages": _checked(messages), "tools": options.tools or None},
        "switches": dict(switches),
        "special_tokens": settings.special_tokens,
        "controls": controls,
        "continues": bool(options.continue_final_message),
    }


class Chat:
    def __init__(self, settings: Preprocessor, tokenizer: Tokenizer) -> None:
        if not (isinstance(settings, Prompts) and settings.chat_template):
            raise AttnError(
                "got messages, and this model has no chat template: it only continues text. Give the prompt "
                "as a string (with no --chat or --system), or export an instruction-tuned checkpoint."
            )
        self._settings, self._tokenizer, self._render = settings, tokenizer, Renderer()
        self._controls = ControlTokens(settings, tokenizer)

    def encode(self, messages: Messages, options: ChatOptions) -> Encoded:
        ids, names = self._controls.ids, [] if options.tools is None else names_of(options.tools)
        reply = self._render(request_for(self._settings, messages, list(ids), options))
        ends = [*reply["ends"], self._settings.special_tokens.get("eos_token", "")]
        calls = CallFormat(names, *map(self._as_written, reply["call"])) if names else None
        return Encoded(
            self._controls.encode(reply["pieces"]), [ids[one] for one in ends if one in ids], calls
        )

    def _as_written(self, pieces: list[str]) -> str:
        """Texts and control tokens, alternating, as a reply has them: without the special ones."""
        written = self._tokenizer.bytes_of
        return "".join(
            written(self._controls.ids[one]).decode() if at % 2 else one for at, one in enumerate(pieces)
        )
