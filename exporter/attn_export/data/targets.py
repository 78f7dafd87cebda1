"""What data says of a piece besides the piece itself. Calibration ignores it, so nothing here may fail."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

LABELS = "y"  # the name of the labels among arrays


class Item(NamedTuple):
    piece: Any
    targets: Any = None  # its labels, a dict of them by output, or one of the classes below


class Columns(dict[str, Any]):
    """The other fields of a text's record. One may be its label."""


@dataclass(frozen=True)
class ClassFolder:
    name: str | None  # None for a file that is beside the folders
    all_names: tuple[str, ...]


@dataclass(frozen=True)
class Miscount:
    pieces: int
    targets: int


class Weighted:
    """Targets that came with sample weights."""


class Positional(dict[str, Any]):
    """A piece with several inputs, which go by their order."""


def by_piece(targets: Any, count: int) -> Iterator[Any]:
    """The targets of a batch, for each of its pieces."""
    if isinstance(targets, Mapping):
        columns = {name: by_piece(one, count) for name, one in targets.items()}
        return ({name: next(column) for name, column in columns.items()} for _ in range(count))
    if hasattr(targets, "shape"):
        targets = np.atleast_1d(targets)
    found = len(targets) if isinstance(targets, list | tuple | range | np.ndarray) else 1
    if targets is None or isinstance(targets, ClassFolder | Miscount | Weighted):
        return (targets for _ in range(count))
    if found != count:
        return (Miscount(count, found) for _ in range(count))
    return iter(
        targets if isinstance(targets, Iterable) and not isinstance(targets, str | bytes) else [targets]
    )
