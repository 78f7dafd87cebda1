"""The rows of a CSV or TSV file."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product, repeat
from pathlib import Path
from typing import Any

from attn_export.data.columns import TEXT, Record, text_columns
from attn_runtime.arrays import MAX_LINE_CHARACTERS, read_lines
from attn_runtime.errors import AttnError

_DELIMITERS = "\t,;"
_NO_DELIMITER = "\x1f"  # for one column, where a comma is text
_TITLE_ROWS = 10  # how far down the header may be


def records_of(path: Path, asked: Sequence[str]) -> Iterator[Record]:
    """The whole file is checked before the first record comes, so a bad row stops an export at once."""
    for _ in read_lines(path):  # which explains a wrong encoding
        pass
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    above, delimiter, header = _header(path, asked)

    def records(quoting: Any) -> Iterator[Record]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = islice(file, above + 1, None)
            reader = csv.reader(
                lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
            )
            for row in reader:
                if any(row[len(header) :]):
                    raise csv.Error(f"line {above + 1 + reader.line_num} has more fields than the header")
                if delimiter == "\t" and any("\n" in one and ("\t" in one or not header[1:]) for one in row):
                    raise csv.Error("a lone quotation mark has joined some rows")
                if "".join(row).strip():
                    yield Record(zip(header, chain(map(str.strip, row), repeat("")), strict=False))

    # Much TSV, and many a single column, is not quoted: its quotation marks are text.
    is_quoting_optional = delimiter in ("\t", _NO_DELIMITER)
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if is_quoting_optional else (csv.QUOTE_MINIMAL,):
        try:
            for _ in records(quoting):
                pass
            return records(quoting)
        except csv.Error as error:
            cause = error
    raise AttnError(f"cannot read {path}: {cause}. Put quotes around each text, or give one a line.")


def _header(path: Path, asked: Sequence[str]) -> tuple[int, str, list[str]]:
    """How many lines are above the header, the delimiter, and the columns' names."""
    with path.open(encoding="utf-8-sig") as file:  # not stripped: the first name may be empty
        lines = [line.rstrip("\n") for line in islice(file, _TITLE_ROWS)]
    for above, delimiter in product(range(len(lines)), _DELIMITERS):
        *titles, names = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            for line in lines[: above + 1]
        )
        # A title has fewer fields than the header. If a line above has as many, both are rows of data.
        is_row = any(sum(map(bool, title)) >= len(names) for title in titles)
        is_lone_text = not names[1:] and text_columns(names, asked or [TEXT])
        if text_columns(names, asked) and (is_lone_text or not is_row):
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
