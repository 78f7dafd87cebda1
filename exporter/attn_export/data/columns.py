"""Choose the column of a table, or the field of some records, that holds the texts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, product
from typing import Any

from attn_export.data.targets import Columns, Item
from attn_runtime.errors import AttnError

TEXT = "text"  # a column of this name is trusted, as one that --column names is
_TEXTS = (TEXT, "sentence", "content", "body", "review", "message", "document", "passage")
_FIRSTS = ("query", "question", "premise", "sentence1", "text1", "text_a", TEXT)
_SECONDS = ("passage", "context", "document", "hypothesis", "sentence2", "text2", "text_b", "text_pair", TEXT)
_ROWS_TO_LOOK_AT = 1000
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_][^\s{_UNSPACED}]*")


class Record(dict[str, str]):
    """One row's texts, by column."""

    others: Mapping[str, Any] = {}  # its fields that are no texts

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Record:
        record = cls({name: value for name, value in fields.items() if isinstance(value, str)})
        record.others = {name: value for name, value in fields.items() if name not in record}
        return record


def texts_of(items: Iterator[Item], asked: Sequence[str], label: str, notes: list[str]) -> Iterator[Item]:
    """Each record's text or pair of texts. The columns are chosen once, for all records."""
    start = list(islice(items, _ROWS_TO_LOOK_AT))
    names = _chosen([piece for piece, _ in start if isinstance(piece, Record)], asked, label)
    if names[1:]:
        notes.append(
            f"The texts are those of the columns {names[0]!r} and {names[1]!r}, or of the first alone for a "
            "model that takes no pairs."
        )
    else:
        notes.append(f"The texts are those of the column {names[0]!r}.")
    empty = 0
    for piece, targets in chain(start, items):
        if not isinstance(piece, Record):
            yield Item(piece, targets)
        elif texts := _cells(piece, names):
            rest = Columns(
                {name: one for name, one in {**piece, **piece.others}.items() if name not in names}
            )
            yield Item(texts if texts[1:] else texts[0], rest if targets is None else targets)
        else:
            empty += 1
    if empty:
        notes.append(f"{empty} row(s) had no text there, and were left out.")


def _key(name: str) -> str:
    return name.strip().lower()


def _cells(record: Record, names: Sequence[str]) -> tuple[str, ...]:
    by_key = {_key(name): text for name, text in reversed(record.items())}
    cells = (record.get(name, by_key.get(_key(name), "")) for name in names)
    return tuple(cell for cell in cells if cell.strip())


def text_columns(names: Iterable[str], asked: Sequence[str]) -> tuple[str, ...]:
    """The columns that were asked for; else the two with a pair's usual names, or one with a text's."""
    known = {_key(name): name for name in sorted(names, key=asked.__contains__)}  # an exact match wins
    usual = (*product(_FIRSTS, _SECONDS), *((name,) for name in (*_TEXTS, *_FIRSTS)))
    for keys in [tuple(map(_key, asked))] if asked else usual:
        if len(known.keys() & keys) == len(keys):
            return tuple(known[key] for key in keys)
    return ()


def _chosen(records: Sequence[Record], asked: Sequence[str], label: str) -> tuple[str, ...]:
    """A usual name is only a hint, as `document` may hold ids. Its column must also have the most words."""
    names = list(dict.fromkeys(chain.from_iterable(records)))
    chosen = text_columns(names, asked) or (tuple(names) if len(names) == 1 and not asked else ())
    counts = {name: [len(_WORD.findall(one[name])) for one in records if one.get(name)] for name in names}
    most_elsewhere = max((sum(counts[name]) for name in names if name not in chosen), default=-1)
    wordiest = [name for name in chosen if _key(name) == TEXT or sum(counts[name]) > most_elsewhere]
    # A pair's other half may be short or empty, but a column of single words holds labels.
    labels = [name for name in chosen if name not in wordiest and max(counts[name], default=2) < 2]
    if chosen and (asked or (wordiest and not labels)):
        return chosen
    if asked or not names:
        wanted = " and ".join(map(repr, asked)) or "one"
        raise AttnError(
            f"{label} has the text columns {names!r:.300}; expected {wanted}. A nested field is not read."
        )
    raise AttnError(
        f"{label} has the text columns {names!r:.300}, and it is not plain which has the texts. Name it with "
        "--column, or give that flag twice for pairs."
    )
