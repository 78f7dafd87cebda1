"""The `generate` command. Every command builds its flags, so nothing here may import numpy."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attn_runtime import console
from attn_runtime.errors import AttnError, first_line

if TYPE_CHECKING:
    from attn_runtime.model import Model
    from attn_runtime.tasks.generation.completion import Completion

_SETTINGS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "checkpoint_sampling"),
    *("seed", "stop", "drafts"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the text to continue; - reads it from standard input")
    parser.add_argument("--chat", action="store_true", help="answer the prompt, through the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: until the context is full")
    parser.add_argument("--temperature", type=float, metavar="T", help="sample; the default is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest that sum to P")
    parser.add_argument(
        "--min-p", type=float, metavar="P", help="sample among those P times as likely as the best"
    )
    parser.add_argument("--repetition-penalty", type=float, metavar="R", help="make repeats rarer; try 1.1")
    parser.add_argument(
        "--checkpoint-sampling", action="store_true", help="use the checkpoint's own settings"
    )
    parser.add_argument("--schema", type=Path, metavar="FILE", help="write JSON that fits this JSON Schema")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a JSON list of tools; implies --chat")
    parser.add_argument("--reply-start", metavar="TEXT", help="continue this reply; implies --chat")
    parser.add_argument("--template-options", metavar="JSON", help="the template's switches; implies --chat")
    parser.add_argument(
        "--no-drafts", dest="drafts", action="store_false", help="write one token in each step"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")


def _parsed(flag: str, text: str | None) -> Any:
    if text is None:
        return None
    try:
        if not isinstance(value := json.loads(text), (dict, list)):
            raise ValueError("it is neither an object nor a list")
        return value
    except (ValueError, RecursionError) as error:
        raise AttnError(
            f"{flag} is not the JSON that was expected ({first_line(error)}). Correct it."
        ) from None


def run(model: Model, arguments: argparse.Namespace) -> None:
    from attn_runtime.arrays import read_text

    # Editors and `echo` add line ends to standard input.
    text = read_text(None).rstrip("\n") if arguments.prompt == "-" else arguments.prompt
    turns = (("system", arguments.system), ("user", text), ("assistant", arguments.reply_start))
    messages = [{"role": role, "content": content} for role, content in turns if content is not None]
    schema, tools = (
        _parsed(str(file), file and read_text(file)) for file in (arguments.schema, arguments.tools)
    )
    switches = _parsed("--template-options", arguments.template_options)
    completion = model.generate(
        messages if arguments.chat or messages[1:] or tools or switches else text,
        schema=schema,
        tools=tools,
        template_options=switches,
        continue_final_message=arguments.reply_start is not None,
        **{name: getattr(arguments, name) for name in _SETTINGS},
    )
    (_print_record if arguments.json else _print_text)(completion)
    if schema is not None and completion.reason != "stop":
        raise AttnError("the JSON was cut short. Allow more tokens, or bound it with maxLength and maxItems.")
    if completion.reason == "context" and not arguments.json:
        print(
            f"Note: the text ends here because the context of {model.signature.lengths[-1]} tokens is full.",
            file=console.terminal(),
        )


def _print_record(completion: Completion) -> None:
    start, written = time.perf_counter(), "".join(completion)
    record = {
        "text": written,
        "reason": completion.reason,
        "prompt_tokens": completion.prompt_tokens,
        "tokens": completion.tokens,
        "tool_calls": completion.tool_calls,
        "seconds": time.perf_counter() - start,
    }
    print(json.dumps(record))


def _print_text(completion: Completion) -> None:
    try:
        for piece in completion:
            sys.stdout.write(piece)
            sys.stdout.flush()
    finally:
        print()
    for call in completion.tool_calls:
        print(json.dumps(call["function"]))
