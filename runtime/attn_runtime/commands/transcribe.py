"""The `transcribe` command: recordings in, timed text out."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attn_runtime import console
from attn_runtime.errors import BAD_INPUT, PASSED, AttnError

if TYPE_CHECKING:  # the parser is built where numpy may be missing
    from attn_runtime.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="WAV, FLAC, MP3, Ogg or Opus")
    parser.add_argument("--language", metavar="CODE", help="the one spoken, such as de (default: detect it)")
    parser.add_argument("--translate", **switch, help="write English (default: as the checkpoint says)")
    parser.add_argument("--timestamps", **switch, help="time each sentence (default: as the model was tuned)")
    parser.add_argument("--no-vad", dest="vad", action="store_false", help="do not pass over non-speech")


def run(model: Model, arguments: argparse.Namespace) -> int:
    """Print a line a segment, after the file's name if there are several; or as JSON, a record a file."""
    from attn_runtime.commands.run import progress_bar

    options = {name: getattr(arguments, name) for name in ("language", "translate", "timestamps", "vad")}
    model.transcribe([0.0], **options)  # a wrong bundle or option is no file's fault
    records: list[dict[str, Any]] = []
    status = PASSED
    for path in arguments.files:
        try:
            with progress_bar(None) as progress:
                transcript = model.transcribe(path, **options, progress=progress)
        except AttnError as error:
            print(f"error: {error}", file=console.terminal())
            records.append({"file": str(path), "error": str(error)})
            status = BAD_INPUT
            continue
        for note in transcript.notes:
            print(f"note: {path}: {note}", file=console.terminal())
        if arguments.json:
            records.append({"file": str(path), **asdict(transcript)})
            continue
        name = f"{path}\t" if len(arguments.files) > 1 else ""
        for segment in transcript.segments:
            print(f"{name}{segment.start:.2f}\t{segment.end:.2f}\t{' '.join(segment.text.split())}")
    if arguments.json:
        print(json.dumps(records, indent=1))
    return status
