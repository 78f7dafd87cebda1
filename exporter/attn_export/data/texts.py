"""Texts, and pairs of texts, from lines, tables and records."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import numpy as np

from attn_runtime.arrays import read_lines
from attn_runtime.errors import AttnError, first_line

_TEXTS = ("text", "sentence", "content", "body", "review", "message", "document", "passage")
_FIRSTS = ("query", "question", "premise", "sentence1", "text1", "text_a", "text")
_SECONDS = (
    "passage",
    "context",
    "document",
    "hypothesis",
    "sentence2",
    "text2",
    "text_b",
    "text_pair",
    "text",
)
_DELIMITERS = "\t,;"
_TITLE_ROWS = 10  # how far down a table's header may be
_NAME_IT = "Name the one with the text `text`, or those of a pair `query` and `passage`."


def _columns(names: Sequence[Any]) -> tuple[Any, ...]:
    """The two that make a pair, or the one with the text, or none."""
    known = {str(name).strip().lower(): name for name in reversed(names)}
    pairs = ((known[a], known[b]) for a in _FIRSTS for b in _SECONDS if a != b and {a, b} <= known.keys())
    return next(chain(pairs, ((known[name],) for name in (*_TEXTS, *_FIRSTS) if name in known)), ())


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


def of_record(record: Mapping[Any, Any], where: str) -> list[Any] | None:
    """The texts or pairs of one record, or of a batch of them; None if it has no text."""
    found = {name: texts for name, value in record.items() if (texts := strings_in(value))}
    if not found:
        return None
    names = _columns(list(found)) or tuple(found) * (len(record) == 1)
    if not names:
        raise AttnError(f"{where} has the fields {list(record)}. {_NAME_IT}")
    return list(zip(*(found[name] for name in names), strict=False)) if names[1:] else found[names[0]]


def of_file(path: Path) -> Iterator[Any]:
    lines = read_lines(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        items = _of_table(path)
    else:
        start = list(islice(lines, _TITLE_ROWS))
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or "".join(start).startswith('{"')
        items = _of_json(path, chain(start, lines)) if is_json else chain(start, lines)
    return (item for item in items if "".join(item).strip())


def _of_json(path: Path, lines: Iterator[str]) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number},"
        try:
            record = json.loads(line or '""')
        except (ValueError, RecursionError) as error:
            raise AttnError(
                f"{where} is not JSON ({first_line(error)}). Expected JSON Lines: one object on each line."
            ) from None
        if isinstance(record, str):
            yield record
        elif isinstance(record, dict) and (_columns(list(record)) or of_record(record, where)):
            chosen = _columns(list(record)) or record
            yield from of_record({name: record[name] for name in chosen}, where) or ()  # null is no text
        else:
            raise AttnError(f'{where} has no text. Expected JSON Lines, each like {{"text": "..."}}.')


def _of_table(path: Path) -> Iterator[Any]:
    for _ in read_lines(path):  # which explains a wrong encoding
        pass

    def items(quoting: Any) -> Iterator[Any]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = islice(file, above + 1, None)
            rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
            for row in rows:
                if any(row[len(header) :]):
                    raise csv.Error(f"line {above + 1 + rows.line_num} has more fields than the header")
                cells = tuple("".join(row[at : at + 1]).strip() for at in places)
                if all(cells):
                    yield cells if cells[1:] else cells[0]

    try:
        above, delimiter, header = _header(path)
        places, quoting = [header.index(name) for name in _columns(header)], int(csv.QUOTE_MINIMAL)
        if delimiter == "\t":
            try:
                sum(1 for _ in items(quoting))
            except csv.Error:  # many data sets in TSV do not quote, so their quotation marks are text
                quoting = csv.QUOTE_NONE
        yield from items(quoting)
    except csv.Error as error:
        raise AttnError(
            f"cannot read {path}: {error}. Put quotes around each text, or give one a line."
        ) from None


def _header(path: Path) -> tuple[int, str, list[str]]:
    """How many lines are above the header, the delimiter, and the columns' names."""
    with path.open(encoding="utf-8-sig") as file:  # not stripped: the first name may be empty
        lines = [line.rstrip("\n") for line in islice(file, _TITLE_ROWS)]
    for (above, line), delimiter in product(enumerate(lines), _DELIMITERS):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if _columns(names):
            # A header of one name shows no delimiter.
            return above, delimiter if names[1:] or path.suffix.lower() == ".tsv" else ",", names
    raise AttnError(
        f"{path} starts with {''.join(lines[:1])[:80]!r}; expected a header that names the columns. "
        f"{_NAME_IT} Or give a .txt file with one text a line."
    )
