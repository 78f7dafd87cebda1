"""The `attn-runtime` command, which is also each bundle's check.pyz."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attn_runtime
from attn_runtime.commands import display, generate, transcribe
from attn_runtime.console import captured, command_line
from attn_runtime.errors import BAD_INPUT, FAILED, PASSED, AttnError
from attn_runtime.interpreters import runtimes


def _load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("bundle", "runtime", "threads", "variant")}


def _check(arguments: argparse.Namespace) -> int:
    result = attn_runtime.check(**_load_options(arguments))
    display.show(result, display.check_text, arguments.json)
    return PASSED if result.passed else FAILED


def _bench(arguments: argparse.Namespace) -> int:
    result = attn_runtime.bench(**_load_options(arguments), seconds=arguments.seconds)
    display.show(result, display.bench_text, arguments.json)
    return PASSED


def _tune(arguments: argparse.Namespace) -> int:
    result = attn_runtime.tune(arguments.bundle, seconds=arguments.seconds)
    display.show(result, display.tune_text, arguments.json)
    return PASSED if result.winner else FAILED


def _doctor(arguments: argparse.Namespace) -> int:
    from attn_runtime.commands.doctor import diagnose

    diagnosis = diagnose()
    display.show(diagnosis, display.doctor_text, arguments.json)
    return PASSED if diagnosis.healthy else BAD_INPUT


def _run(arguments: argparse.Namespace) -> int:
    from attn_runtime.commands import run

    request = run.Request(**{one.name: getattr(arguments, one.name) for one in fields(run.Request)})

    def show(records: list[run.Record]) -> None:
        for line in [json.dumps(records, indent=1)] if arguments.json else map(run.record_text, records):
            print(line)

    try:
        show(run.run(attn_runtime.load(**_load_options(arguments)), request))
    except run.PartialFailure as error:
        show(error.records)
        raise
    return PASSED


def _generate(arguments: argparse.Namespace) -> int:
    generate.run(attn_runtime.load(**_load_options(arguments)), arguments)
    return PASSED


def _transcribe(arguments: argparse.Namespace) -> int:
    return transcribe.run(attn_runtime.load(**_load_options(arguments)), arguments)


def _parser(own_bundle: Path | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="check.pyz" if own_bundle else "attn-runtime", description="Check, run and time a bundle."
    )
    parser.add_argument("--version", action="version", version=f"attn-runtime {attn_runtime.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        action: Any, summary: str, bundle: bool = True, loads: bool = True, has_operands: bool = False
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(action.__name__.lstrip("_"), help=summary, description=summary)
        sub.set_defaults(action=action)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--verbose", action="store_true", help="show the interpreter's log")
        if own_bundle and has_operands:  # an optional folder could not be told from the first of them
            sub.set_defaults(bundle=own_bundle)
        elif bundle:
            optional: dict[str, Any] = {"nargs": "?", "default": own_bundle} if own_bundle else {}
            sub.add_argument("bundle", type=Path, help="the bundle's folder", **optional)
        if bundle and loads:
            sub.add_argument("--runtime", choices=list(runtimes.MODULES), help="the interpreter to use")
            sub.add_argument("--threads", type=int, help="default: the cores, up to 4")
            sub.add_argument("--variant", help="the model file to use, if the bundle has several")
        return sub

    command(_check, "compare the model with the original's recorded outputs")
    run = command(_run, "run the model on arrays, text or images")
    given = run.add_mutually_exclusive_group(required=True)
    given.add_argument("--input", "-i", type=Path, help=".npy, or .npz keyed by input name")
    given.add_argument("--text", action="append", help="a text; may be repeated")
    given.add_argument("--text-file", type=Path, help="UTF-8, one text a line")
    given.add_argument("--document", type=Path, help="UTF-8, one text of any length")
    given.add_argument("--image", type=Path, action="append", help="an image or a folder; may be repeated")
    second = run.add_mutually_exclusive_group()
    second.add_argument("--query", help="rank the texts by how well they match this")
    second.add_argument("--question", help="find the answer to this in each text")
    second.add_argument("--pair", action="append", help="the second text of a pair; one for each --text")
    run.add_argument("--output", "-o", type=Path, help=".npz for every output, .npy for the first")
    run.add_argument("--truncate", action="store_true", help="cut over-long texts instead of refusing them")
    run.add_argument("--normalize", action="store_true", help="scale embeddings to length 1")
    generate.add_arguments(command(_generate, "write text with a language model", has_operands=True))
    transcribe.add_arguments(command(_transcribe, "write down what recordings say", has_operands=True))
    bench = command(_bench, "measure latency and memory")
    bench.add_argument("--seconds", type=float, default=2.0, help="time spent measuring (default: 2)")
    tune = command(_tune, "find and remember the fastest settings that pass on this device", loads=False)
    tune.add_argument("--seconds", type=float, default=0.5, help="time for each candidate (default: 0.5)")
    command(_doctor, "describe this system and test its interpreters", bundle=False)
    return parser


def main(argv: Sequence[str] | None = None, own_bundle: Path | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if own_bundle and (
        not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"))
    ):
        words.insert(0, "check")
    with command_line():
        arguments = _parser(own_bundle).parse_args(words)
        if arguments.action is not _doctor and find_spec("numpy") is None:
            raise AttnError("numpy is not installed. The `doctor` command prints what to install here.")
        with captured(2, verbose=arguments.verbose):
            status: int = arguments.action(arguments)
    return status
