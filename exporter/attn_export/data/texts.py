"""Texts, and records of texts, from files and from Python's containers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from attn_export.data import tables
from attn_export.data.columns import Record
from attn_export.data.targets import by_piece
from attn_runtime.arrays import read_lines
from attn_runtime.errors import AttnError, first_line

_TITLE_LINES = 10


def strings_in(value: Any) -> list[str] | None:
    """The strings of a string, a list, an array or a tensor; None if it holds anything else."""
    if isinstance(value, list | tuple):
        flat = list(value)
    elif isinstance(value, str | bytes):
        flat = [value]
    elif hasattr(value, "shape") and np.asarray(value).dtype.kind in "OSUT":
        flat = np.asarray(value).ravel().tolist()
    else:
        return None
    if not flat or not all(isinstance(one, str | bytes) for one in flat):
        return None
    try:
        return [one.decode() if isinstance(one, bytes) else str(one) for one in flat]
    except UnicodeDecodeError as error:
        raise AttnError(
            f"the data has bytes that are not UTF-8 ({error.reason}). Decode them first."
        ) from None


def records_in(batch: Mapping[Any, Any]) -> list[Record]:
    """The text fields of one record, or of a batch of them."""
    found = {str(name): texts for name, value in batch.items() if (texts := strings_in(value))}
    records = [Record(zip(found, row, strict=True)) for row in zip_longest(*found.values(), fillvalue="")]
    others = {str(name): value for name, value in batch.items() if str(name) not in found}
    if records and others:
        for record, own in zip(
            records, by_piece(others, len(records)) if records[1:] else [others], strict=True
        ):
            record.others = own
    return records


def of_file(path: Path, asked: Sequence[str]) -> Iterator[str | Record]:
    if path.suffix.lower() in (".csv", ".tsv"):
        return tables.records_of(path, asked)
    if path.is_file():  # a bad line is reported before the slow work starts; a pipe can be read only once
        for _ in _of_lines(path):
            pass
    return _of_lines(path)


def _of_lines(path: Path) -> Iterator[str | Record]:
    lines = read_lines(path)
    start = list(islice(lines, _TITLE_LINES))
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or "".join(start).startswith('{"'):
        return _of_json(path, chain(start, lines))
    return filter(None, chain(start, lines))


def _of_json(path: Path, lines: Iterator[str]) -> Iterator[str | Record]:
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number},"
        if line.startswith("["):
            raise AttnError(f"{where} starts a JSON array. Expected JSON Lines: one object on each line.")
        try:
            record = json.loads(line or '""')
        except (ValueError, RecursionError) as error:
            raise AttnError(
                f"{where} is not JSON ({first_line(error)}). Expected JSON Lines: one object on each line."
            ) from None
        if isinstance(record, dict):
            # A list of tags beside a text is no batch of records.
            is_batch = not any(isinstance(value, str) for value in record.values())
            yield from (records_in(record) if is_batch else []) or [Record.of(record)]
        elif not isinstance(record, str):
            raise AttnError(f'{where} has no text. Expected JSON Lines, each like {{"text": "..."}}.')
        elif record.strip():
            yield record
