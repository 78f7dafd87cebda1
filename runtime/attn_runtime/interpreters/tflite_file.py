"""Show a TFLite interpreter one graph of a file, with one copy of the file for all graphs.

An interpreter packs the weights again for every graph that it sees. It reads the file's lists of graphs and
of signatures only while it is built. So the model is copied into a file that has no name, which each
interpreter maps, and those two lists are cut to one entry before each is built.

A large model should not be in memory twice, as that copy and as the packed weights. Its copy lasts only until
the interpreter is built, and the bundle's own file then takes its place at the same addresses.
"""

from __future__ import annotations

import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from attn_runtime.bundle.folder import Bundle
from attn_runtime.device import files, mappings
from attn_runtime.device.locks import SafeLock

# Field numbers in TFLite's FlatBuffers schema: of Model, and of SignatureDef.
_SUBGRAPHS, _SIGNATURES, _KEY, _SUBGRAPH_INDEX = 2, 7, 2, 4

MIN_MAPPED_BYTES = 16 << 20  # a smaller model keeps its private copy, which nothing can overwrite


class TFLiteFile:
    def __init__(self, blocks: Iterable[bytes]) -> None:
        file = files.anonymous_file(files.MODEL_COPY)
        self._close = weakref.finalize(self, file.close)
        self._close.atexit = False  # other handlers may still run the model
        file.writelines(blocks)
        file.flush()
        self.descriptor = file.fileno()
        self.size, self._path, self._lock = file.tell(), files.path_of(file), SafeLock()
        self._content = mmap.mmap(file.fileno(), 0)
        self._original: dict[int, int] = {}  # offset -> word, wherever one was ever changed

    def load(self, graph: str, build: Callable[..., Any], is_alone: bool = False) -> Any:
        """`build` an interpreter that sees only that graph. `is_alone` says that it calls no other."""
        return self._lock.run(self._load, graph, build, is_alone)

    def require_intact(self) -> None:
        """Nothing else can write to the copy."""

    def close(self) -> None:
        self._content.close()
        self._close()

    def _load(self, graph: str, build: Callable[..., Any], is_alone: bool) -> Any:
        self._write(self._original)  # first and not last, so it does not matter how the load before ended
        edits = self._edits(graph, is_alone)
        self._original.update({at: self._word(at) for at in edits})
        self._write(edits)
        if Path(self._path).exists():
            return build(model_path=self._path)
        return build(model_content=bytes(self._content))  # on Windows, or without /proc: a copy for each

    def _write(self, words: dict[int, int]) -> None:
        for at, word in words.items():
            struct.pack_into("<I", self._content, at, word)

    def _edits(self, graph: str, is_alone: bool) -> dict[int, int]:
        """Offset -> word. Empty for a file of one graph, or whose graphs may call each other by number."""
        fields = [self._field(self._target(0), number) for number in (_SUBGRAPHS, _SIGNATURES)]
        if not all(fields):
            return {}
        # A list is its length, and then for each entry the distance from there to the entry's table.
        graphs, signatures = map(self._target, fields)
        if not (is_alone or 1 < self._word(graphs) == self._word(signatures)):
            return {}
        for number in range(self._word(signatures)):
            signature = self._entry(signatures, number)
            key, index = self._target(self._field(signature, _KEY)), self._field(signature, _SUBGRAPH_INDEX)
            if self._content[key + 4 : key + 4 + self._word(key)] == graph.encode():
                subgraph = self._entry(graphs, self._word(index) if index else 0)
                edits = {graphs: 1, graphs + 4: subgraph - (graphs + 4)}
                edits |= {signatures: 1, signatures + 4: signature - (signatures + 4)}
                return edits | {index: 0} if index else edits
        return {}

    def _word(self, at: int, kind: str = "<I") -> int:
        return int(struct.unpack_from(kind, self._content, at)[0])

    def _target(self, at: int) -> int:
        return at + self._word(at)

    def _entry(self, vector: int, number: int) -> int:
        return self._target(vector + 4 + 4 * number)

    def _field(self, table: int, number: int) -> int:
        """Its offset in the file, or 0 if the table leaves it out."""
        vtable, slot = table - self._word(table, "<i"), 4 + 2 * number
        offset = self._word(vtable + slot, "<H") if slot < self._word(vtable, "<H") else 0
        return table + offset if offset else 0


class MappedFile:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self._bundle, self._name, self._lock = bundle, name, SafeLock()
        self.size = os.fstat(bundle.descriptor(name)).st_size
        self._first: TFLiteFile | None = TFLiteFile(bundle.blocks(name))  # a damaged file is refused at once

    def require_intact(self) -> None:
        """Reading a mapped file that was cut short would kill the process."""
        self._bundle.require_intact(self._name)

    def load(self, graph: str, build: Callable[..., Any], is_alone: bool = False) -> Any:
        return self._lock.run(self._load, graph, build, is_alone)

    def _load(self, graph: str, build: Callable[..., Any], is_alone: bool) -> Any:
        first, self._first = self._first, None
        with closing(first or TFLiteFile(self._bundle.blocks(self._name))) as copy:
            interpreter = copy.load(graph, build, is_alone)
            mapped = mappings.read_only_mappings(copy.descriptor, files.MODEL_COPY)
            self.require_intact()
            for mapping in mapped:
                mapping.replace_with(self._bundle.descriptor(self._name))
            if mapped:  # the interpreter keeps the copy open
                os.ftruncate(copy.descriptor, 0)
        interpreter.allocate_tensors()  # which packs the weights
        for mapping in mapped:
            mapping.release()
        return interpreter


def open_file(source: bytes | tuple[Bundle, str]) -> TFLiteFile | MappedFile:
    if isinstance(source, bytes):
        return TFLiteFile([source])
    bundle, name = source
    descriptor = bundle.descriptor(name)
    if os.fstat(descriptor).st_size >= MIN_MAPPED_BYTES and mappings.can_map(descriptor):
        return MappedFile(bundle, name)
    return TFLiteFile(bundle.blocks(name))
