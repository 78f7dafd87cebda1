"""The child process that renders a chat template. It reads one JSON request and prints one JSON reply.

A template comes with a checkpoint, so it is not trusted. Jinja's sandbox keeps it from Python's objects,
but not from using any amount of time and memory. Hence a process of its own, with limits.
"""

from __future__ import annotations

import faulthandler
import json
import re
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from attn_runtime.errors import AttnError, first_line
from attn_runtime.tasks.generation.template_tokens import pieces_of, reply_ends

OLDEST_JINJA = (3, 1, 6)  # earlier sandboxes have known ways out
MEMORY_BYTES = 256 << 20
_ADVICE = "Write the prompt as a string instead, or export a checkpoint with another template."


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: Any) -> NoReturn:
    raise AttnError(f"the chat template refuses these messages: {first_line(ValueError(message))}.")


def _as_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _limit(seconds: float) -> None:
    faulthandler.dump_traceback_later(seconds, exit=True)  # it works while Python's lock is held, too
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # there is a lower limit already
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def _reply(
    *,
    source: str,
    messages: list[Any],
    variables: dict[str, Any],
    controls: list[str],
    seconds: float,
    characters: int,
) -> dict[str, list[str]]:
    if tuple(map(int, re.findall(r"\d+", jinja2.__version__)[:3])) < OLDEST_JINJA:
        raise AttnError(
            f"jinja2 is {jinja2.__version__}, whose sandbox is not safe; chat needs "
            f"{'.'.join(map(str, OLDEST_JINJA))} or later. Run `pip install --upgrade jinja2`."
        )
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _as_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    _limit(seconds)
    try:
        template = environment.from_string(source)

        def render(turns: list[Any], is_open: bool) -> str:
            return template.render(variables, messages=turns, add_generation_prompt=is_open)

        text = render(messages, True)
        if not 0 < len(text) <= characters:
            raise AttnError(
                f"the chat template gives {len(text)} characters; expected 1 to {characters}. {_ADVICE}"
            )
        pieces = pieces_of(text, render, source, messages, controls)
        return {"pieces": pieces, "ends": reply_ends(render, controls)}
    except AttnError:
        raise
    except MemoryError:
        raise AttnError(f"the chat template needs over {MEMORY_BYTES >> 20} MiB. {_ADVICE}") from None
    except Exception as error:  # a template can cause any
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise AttnError(f"the chat template fails on these messages ({cause}). {_ADVICE}") from None


def main() -> None:
    try:
        reply: dict[str, Any] = _reply(**json.load(sys.stdin))
    except AttnError as error:
        reply = {"error": str(error)}
    json.dump(reply, sys.stdout)
