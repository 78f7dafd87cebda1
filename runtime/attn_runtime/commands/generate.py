"""The `generate` command. Every command builds its flags, so nothing here may import numpy."""

from __future__ import annotations

import argparse
import json
import sys
import time
from typing import TYPE_CHECKING

from attn_runtime import console

if TYPE_CHECKING:
    from attn_runtime.model import Model

_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the text to continue; - reads it from standard input")
    parser.add_argument("--chat", action="store_true", help="answer the prompt, through the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="default: until the context is full")
    parser.add_argument("--temperature", type=float, metavar="T", help="sample; the default is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest that sum to P")
    parser.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")


def run(model: Model, arguments: argparse.Namespace) -> None:
    from attn_runtime.arrays import read_text

    # Editors and `echo` add line ends to standard input.
    text = read_text(None).rstrip("\n") if arguments.prompt == "-" else arguments.prompt
    turns = (("system", arguments.system), ("user", text))
    messages = [{"role": role, "content": content} for role, content in turns if content is not None]
    prompt = messages if arguments.chat or arguments.system is not None else text
    completion = model.generate(prompt, **{name: getattr(arguments, name) for name in _SETTINGS})
    if arguments.json:
        start, written = time.perf_counter(), "".join(completion)
        record = {
            "text": written,
            "reason": completion.reason,
            "prompt_tokens": completion.prompt_tokens,
            "tokens": completion.tokens,
            "seconds": time.perf_counter() - start,
        }
        print(json.dumps(record))
        return
    try:
        for piece in completion:
            sys.stdout.write(piece)
            sys.stdout.flush()
    finally:
        print()
    if completion.reason == "context":
        print(
            f"Note: the text ends here because the context of {model.signature.lengths[-1]} tokens is full.",
            file=console.terminal(),
        )
