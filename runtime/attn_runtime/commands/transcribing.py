"""The `transcribe` command: recordings in, timed text out."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the parser is built where numpy may be missing
    from attn_runtime.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="WAV or FLAC, of any length")
    parser.add_argument("--language", metavar="CODE", help="the one spoken, such as de (default: detect it)")
    parser.add_argument("--translate", action="store_true", help="write English, whatever is spoken")


def run(model: Model, arguments: argparse.Namespace) -> None:
    """Print a line a segment, after the file's name if there are several; or as JSON, a record a file."""
    from attn_runtime.commands.running import progress_bar

    records = []
    for path in arguments.files:
        with progress_bar(None) as progress:
            transcript = model.transcribe(
                path, language=arguments.language, translate=arguments.translate, progress=progress
            )
        if arguments.json:
            records.append({"file": str(path), **asdict(transcript)})
            continue
        name = f"{path}\t" * (len(arguments.files) > 1)
        for segment in transcript.segments:
            print(f"{name}{segment.start:.2f}\t{segment.end:.2f}\t{' '.join(segment.text.split())}")
    if arguments.json:
        print(json.dumps(records, indent=1))
