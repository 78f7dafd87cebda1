"""The rows of a CSV or TSV file."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from attn_export.data.columns import STATED, Record, named
from attn_runtime.arrays import MAX_LINE_CHARACTERS, read_lines
from attn_runtime.errors import AttnError

_DELIMITERS = "\t,;"
_NO_DELIMITER = "\x1f"  # for one column, where a comma is text
_TITLE_ROWS = 10  # how far down the header may be


def records_of(path: Path, asked: Sequence[str]) -> Iterator[Record]:
    for _ in read_lines(path):  # which explains a wrong encoding
        pass
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))

    def rows(quoting: Any) -> Iterator[list[str]]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = islice(file, above + 1, None)
            reader = csv.reader(
                lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
            )
            for row in reader:
                if any(row[len(header) :]):
                    raise csv.Error(f"line {above + 1 + reader.line_num} has more fields than the header")
                yield row

    def has_plain_quotation_marks() -> bool:
        """Much TSV does not quote. Read as quoted, it fails, or a lone mark swallows some rows."""
        try:
            cells = (cell for row in rows(csv.QUOTE_MINIMAL) for cell in row if "\n" in cell)
            return any(delimiter == "\t" and ("\t" in cell or not header[1:]) for cell in cells)
        except csv.Error:
            return True

    try:
        above, delimiter, header = _header(path, asked)
        is_plain = delimiter in ("\t", _NO_DELIMITER) and has_plain_quotation_marks()
        for row in rows(csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL):
            if "".join(row).strip():
                cells = (*map(str.strip, row), *[""] * len(header))
                yield Record(zip(header, cells, strict=False))
    except csv.Error as error:
        raise AttnError(
            f"cannot read {path}: {error}. Put quotes around each text, or give one a line."
        ) from None


def _header(path: Path, asked: Sequence[str]) -> tuple[int, str, list[str]]:
    """How many lines are above the header, the delimiter, and the columns' names."""
    with path.open(encoding="utf-8-sig") as file:  # not stripped: the first name may be empty
        lines = [line.rstrip("\n") for line in islice(file, _TITLE_ROWS)]
    for above, delimiter in product(range(len(lines)), _DELIMITERS):
        *titles, names = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            for line in lines[: above + 1]
        )
        # A title has fewer fields than the header. A line with as many is a row, and then so is this one.
        is_row = any(sum(map(bool, title)) >= len(names) for title in titles)
        if named(names, asked) and (not is_row or (not names[1:] and named(names, asked or [STATED]))):
            if not names[1:]:
                delimiter = "\t" if path.suffix.lower() == ".tsv" else _NO_DELIMITER
            numbered = (f"{name} ({at + 1})" if name in names[:at] else name for at, name in enumerate(names))
            return above, delimiter, list(numbered)
    advice = "Check the name." if asked else "Name that column with --column, or add a header with `text`."
    raise AttnError(
        f"{path} starts with {''.join(lines[:1])[:200]!r}; expected a header that names "
        f"{' and '.join(map(repr, asked)) or 'the column of texts'}. {advice} "
        "A .txt file, with one text a line, needs no header."
    )
