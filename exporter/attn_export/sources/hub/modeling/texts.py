"""How a checkpoint takes text, and lines of text as samples."""

from collections.abc import Iterable, Iterator
from itertools import chain, cycle

import numpy as np

from attn_export.model.original import TextItem
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.settings.sentence import is_cross_encoder
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.task import Answering, Classification, Task
from attn_runtime.tasks.tokenizer import Tokenizer

QUERY_WORDS = (3, 12)
PASSAGE_TOKENS = (64, 128, 256)  # in turn, so that little data still makes several samples
_LABEL = "a text of the data"


def use_of_pairs(checkpoint: Checkpoint, task: Task) -> str:
    """The value of `Text.pairs`."""
    if isinstance(task, Answering):
        return "expected"
    if not isinstance(task, Classification) or checkpoint.head != "SequenceClassification":
        return "refused"
    is_scorer = len(task.labels) == 1 and not checkpoint.config.get("problem_type")
    is_inference = "entailment" in map(str.lower, task.labels)
    return "expected" if is_scorer or is_inference or is_cross_encoder(checkpoint) else "allowed"


def _as_pairs(items: Iterable[TextItem], notes: list[str]) -> Iterator[TextItem]:
    """Give each single line a query: words of its own, which match it, or of the line before."""
    random, made = np.random.default_rng(0), 0
    earlier: list[str] = []
    for item in items:
        if isinstance(item, tuple) or item.count("\t") == 1:
            yield item if isinstance(item, tuple) else (item.partition("\t")[0], item.partition("\t")[2])
            continue
        own, count = item.split(), int(random.integers(*QUERY_WORDS))
        words = earlier if made % 2 else own
        start = int(random.integers(max(len(words) - count, 0) + 1))
        yield " ".join(words[start : start + count]), item
        earlier, made = own, made + 1
    if made:
        notes.append(
            f"The model takes pairs, so {made} line(s) were given a query made of the data's own words. "
            "To give real pairs, put a tab between the two texts of a line."
        )


def one_per_line(
    tokenizer: Tokenizer, pairs: str, length: int, items: Iterable[TextItem], notes: list[str]
) -> Iterator[Arrays]:
    cut = 0
    for item in _as_pairs(items, notes) if pairs == "expected" else items:
        parts = [tokenizer.ids(text, _LABEL) for text in (item if isinstance(item, tuple) else [item])]
        cut += sum(map(len, parts)) > tokenizer.room(length, len(parts))
        yield tokenizer.encode(item, length, truncate=True, label=_LABEL)
    if cut:
        notes.append(f"{cut} line(s) of the data had over {length} tokens; only their starts were used.")


def packed(
    tokenizer: Tokenizer, length: int, items: Iterable[TextItem], notes: list[str]
) -> Iterator[Arrays]:
    """Running text in windows of exactly `length` tokens, for a layer that has no padding mask."""
    room, windows = max(tokenizer.room(length), 1), 0
    waiting: list[int] = []
    for text in chain.from_iterable(item if isinstance(item, tuple) else [item] for item in items):
        waiting += tokenizer.ids(text, _LABEL)
        whole = len(waiting) // room * room
        for start in range(0, whole, room):
            windows += 1
            yield {
                name: one[:, :length] for name, one in tokenizer.framed(waiting[start : start + room]).items()
            }
        del waiting[:whole]
    notes.append(
        f"The text was joined into {windows} sample(s) of {length} tokens, as there is no --padding-mask."
    )


def running(
    tokenizer: Tokenizer, length: int, items: Iterable[TextItem], notes: list[str]
) -> Iterator[Arrays]:
    """Passages for a language model. Short lines are joined, and only one past `length` is divided."""
    opening = tokenizer.opening_ids()
    room = max(length - len(opening), 1)
    for passage in _passages(tokenizer, room, items):
        ids = tokenizer.ids(passage, _LABEL)
        for start in range(0, len(ids), room):
            yield {"input_ids": np.array([(opening + ids[start : start + room])[:length]], np.int32)}


def _passages(tokenizer: Tokenizer, room: int, items: Iterable[TextItem]) -> Iterator[str]:
    sizes = cycle(min(size, room) for size in PASSAGE_TOKENS)
    left = next(sizes)
    lines: list[str] = []
    for line in chain.from_iterable(item if isinstance(item, tuple) else [item] for item in items):
        count = len(tokenizer.ids(line, _LABEL)) + 1  # with its line end
        if lines and count > left:
            yield "\n".join(lines)
            lines, left = [], next(sizes)
        lines.append(line)
        left -= count
    if lines:
        yield "\n".join(lines)
