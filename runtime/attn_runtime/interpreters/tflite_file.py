"""Show a TFLite interpreter one graph of a file.

Interpreters prepare every graph that they see, and pack the weights again for each. They read the file's
lists of graphs and signatures only while they are built, so those two lists are shortened before each.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import TypeVar

from attn_runtime.device.locks import SafeLock

Built = TypeVar("Built")
# Field numbers in TFLite's schema: of Model, and of SignatureDef.
_SUBGRAPHS, _SIGNATURES, _KEY, _SUBGRAPH_INDEX = 2, 7, 2, 4


class TFLiteFile:
    def __init__(self, content: bytes) -> None:
        """Takes `content` over: it must be read from a checked file, and used by nothing else."""
        self._content, self._lock = content, SafeLock()
        self._original: dict[int, int] = {}  # position -> word, wherever one was ever changed

    def _word(self, at: int, kind: str = "<I") -> int:
        return int(struct.unpack_from(kind, self._content, at)[0])

    def _target(self, at: int) -> int:
        return at + self._word(at)

    def _field(self, table: int, number: int) -> int | None:
        layout = table - self._word(table, "<i")
        offset = self._word(layout + 4 + 2 * number, "<H") if 4 + 2 * number < self._word(layout, "<H") else 0
        return table + offset if offset else None

    def _edits(self, graph: str, is_alone: bool) -> dict[int, int]:
        """Position -> word. None for a file of one graph, or whose graphs may call each other by number."""
        fields = [self._field(self._target(0), number) for number in (_SUBGRAPHS, _SIGNATURES)]
        lists = [self._target(field) for field in fields if field]
        if len(lists) < 2 or not (is_alone or 1 < self._word(lists[0]) == self._word(lists[1])):
            return {}
        for number in range(self._word(lists[1])):
            signature = self._target(lists[1] + 4 + 4 * number)
            key, index = (
                self._target(self._field(signature, _KEY) or 0),
                self._field(signature, _SUBGRAPH_INDEX),
            )
            if self._content[key + 4 : key + 4 + self._word(key)] == graph.encode():
                subgraph = self._target(lists[0] + 4 + 4 * (self._word(index) if index else 0))
                firsts = {at + 4: table - (at + 4) for at, table in zip(lists, (subgraph, signature))}
                return {**dict.fromkeys(lists, 1), **firsts, **({index: 0} if index else {})}
        return {}

    def _write(self, words: dict[int, int]) -> None:
        # Interpreters take only `bytes`, and a copy for each graph would be as large as the model.
        start = ctypes.cast(ctypes.c_char_p(self._content), ctypes.c_void_p).value or 0
        for at, word in words.items():
            ctypes.memmove(start + at, struct.pack("<I", word), 4)

    def load(self, graph: str, build: Callable[[bytes], Built], is_alone: bool = False) -> Built:
        """`build` on the file with only that graph. `is_alone` says that it is known to call no other."""
        return self._lock.run(self._load, graph, build, is_alone)

    def _load(self, graph: str, build: Callable[[bytes], Built], is_alone: bool) -> Built:
        self._write(self._original)  # first and not last, so it does not matter how the load before ended
        edits = self._edits(graph, is_alone)
        self._original.update({at: self._word(at) for at in edits})
        self._write(edits)
        return build(self._content)
