"""Messages to the ids of a prompt, through the checkpoint's template."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from attn_runtime.arrays import MAX_LINE_CHARACTERS
from attn_runtime.bundle.generation import Prompts
from attn_runtime.bundle.task import Preprocessor
from attn_runtime.device import child
from attn_runtime.errors import AttnError, first_line
from attn_runtime.tasks.generation.controls import ControlTokens
from attn_runtime.tasks.tokenizer import Tokenizer, require_text

Messages = Sequence[Mapping[str, Any]]

RENDER_SECONDS = 5.0
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
# The child finds this package, which may be in check.pyz, and jinja2 where this process does.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; import attn_runtime.tasks.generation.sandbox as it; it.main()"
)


def _checked(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise AttnError(f"the prompt is {messages!r:.60}; expected a string, or messages such as {_EXAMPLE}.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise AttnError(
                f"message {number} is {message!r:.60}; expected a role and a content, as in {_EXAMPLE}."
            )
        for key in ("role", "content"):
            require_text(message[key], f"the {key} of message {number}")
    return list(map(dict, messages))


class Chat:
    def __init__(self, settings: Preprocessor, tokenizer: Tokenizer) -> None:
        if not (isinstance(settings, Prompts) and settings.chat_template):
            raise AttnError(
                "got messages, and this model has no chat template: it only continues text. Give the prompt "
                "as a string (with no --chat or --system), or export an instruction-tuned checkpoint."
            )
        self._settings, self._controls = settings, ControlTokens(settings, tokenizer)

    def encode(self, messages: Messages) -> tuple[list[int], list[int]]:
        """The ids up to where the assistant's reply starts, and those that end the reply."""
        ids = self._controls.ids
        pieces, ends = rendered(self._settings, messages, list(ids))
        ends.append(self._settings.special_tokens.get("eos_token", ""))
        return self._controls.encode(pieces), [ids[one] for one in ends if one in ids]


def rendered(settings: Prompts, messages: Messages, controls: list[str]) -> tuple[list[str], list[str]]:
    """The prompt, as texts and the template's own control tokens, alternating; and those that end a reply."""
    if not (find_spec("jinja2") and find_spec("markupsafe")):
        raise AttnError("chat needs the jinja2 package. Run `pip install jinja2`.")
    request = {
        "source": settings.chat_template,
        "messages": _checked(messages),
        "variables": {**settings.special_tokens, "tools": None, "documents": None},
        "controls": controls,
        "seconds": RENDER_SECONDS,
        "characters": MAX_LINE_CHARACTERS,
    }
    try:
        given = json.dumps(request)
    except (TypeError, ValueError) as error:
        raise AttnError(
            f"the messages hold more than plain data ({first_line(error)}). Leave that out."
        ) from None
    process = child.run([sys.executable, "-c", _START, *sys.path], input=given)
    if process.returncode:
        is_late = "Timeout (" in process.stderr
        cause = f"it ran for over {RENDER_SECONDS:g} s" if is_late else child.cause_of_death(process)
        raise AttnError(f"the chat template did not finish: {cause}. Write the prompt as a string instead.")
    reply = json.loads(process.stdout)
    if "error" in reply:
        raise AttnError(reply["error"])
    return reply["pieces"], reply["ends"]
