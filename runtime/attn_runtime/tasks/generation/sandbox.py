"""The child process that renders a chat template. Each line of its input is a JSON request, and gets a reply.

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
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from attn_runtime.errors import AttnError, first_line
from attn_runtime.tasks.generation.template_tokens import call_format, pieces_of, reply_ends

OLDEST_JINJA = (3, 1, 6)  # earlier sandboxes have known ways out
MEMORY_BYTES = 256 << 20
_ADVICE = "Write the prompt as a string instead, or export a checkpoint with another template."
_OURS = {"messages", "tools", "documents", "add_generation_prompt"}
_HERE = "27182818284"  # marks the end of a message that is to be continued; no filter changes it


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: Any) -> NoReturn:
    raise AttnError(
        f"the chat template refuses these messages: {first_line(ValueError(message)).rstrip('!')}."
    )


def _as_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # there is a lower limit already
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


@lru_cache(1)
def _compiled(source: str) -> tuple[jinja2.Template, set[str]]:
    """The template, and the variables that it reads."""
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
    return environment.from_string(source), jinja2.meta.find_undeclared_variables(environment.parse(source))


def _require_read(switches: dict[str, Any], variables: set[str], special_tokens: dict[str, str]) -> None:
    """A switch that the template does not have would silently do nothing."""
    own = sorted(name for name in variables - _OURS - special_tokens.keys() if not name.endswith("_token"))
    for name in switches.keys() - own:
        raise AttnError(
            f"the chat template has no option {name!r}; it has {', '.join(own) or 'none'}. Leave it out."
        )


def _up_to_the_mark(pieces: list[str], content: str) -> list[str]:
    last = max((at for at in range(0, len(pieces), 2) if _HERE in pieces[at]), default=None)
    if last is None:
        raise AttnError("the chat template leaves out the final message, so it cannot be continued.")
    text, _, after = pieces[last].rpartition(_HERE)
    is_trimmed = not after.startswith(" ")  # the space after the mark shows that
    return [*pieces[:last], text.rstrip() if is_trimmed and content.strip() else text]


def _reply(
    *,
    source: str,
    given: dict[str, Any],
    switches: dict[str, Any],
    special_tokens: dict[str, str],
    controls: list[str],
    continues: bool,
    characters: int,
) -> dict[str, Any]:
    template, variables = _compiled(source)
    _require_read(switches, variables, special_tokens)
    given, final = {**given, **switches}, given["messages"][-1]
    content = final["content"]
    if continues:
        final["content"] += f"{_HERE} "

    def render(own: dict[str, Any], is_open: bool) -> str:
        return template.render({**special_tokens, "documents": None, **own, "add_generation_prompt": is_open})

    text = render(given, not continues)
    if not 0 < len(text) <= characters:
        raise AttnError(
            f"the chat template gives {len(text)} characters; expected 1 to {characters}. {_ADVICE}"
        )
    if given["tools"] and text == render({**given, "tools": None}, not continues):
        raise AttnError(
            "got tools, and this model's chat template ignores them. Export a checkpoint tuned for tools."
        )
    pieces = pieces_of(text, lambda own: render(own, not continues), source, given, controls)
    ends = reply_ends(render, given, controls)
    return {
        "pieces": _up_to_the_mark(pieces, content) if continues else pieces,
        "ends": ends,
        "call": given["tools"] and call_format(render, given, controls, ends),
    }


def _answer(line: str) -> dict[str, Any]:
    request = json.loads(line)
    # This timer works while Python's lock is held, too.
    faulthandler.dump_traceback_later(request.pop("seconds"), exit=True)
    _limit_memory()  # after the timer's thread has its stack
    try:
        return _reply(**request)
    except AttnError as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": f"the chat template needs over {MEMORY_BYTES >> 20} MiB. {_ADVICE}"}
    except Exception as error:  # a template can cause any
        cause = f"{type(error).__name__}: {first_line(error)}"
        return {"error": f"the chat template fails on these messages ({cause}). {_ADVICE}"}
    finally:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    for line in sys.stdin:
        print(json.dumps(_answer(line)), flush=True)
