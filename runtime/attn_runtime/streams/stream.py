"""A stream: one sequence, fed to a causal model a few positions at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.manifest import Manifest
from attn_runtime.bundle.signature import Lengths, Signature, TensorSpec
from attn_runtime.device.locks import SafeLock
from attn_runtime.errors import AttnError
from attn_runtime.streams.names import CACHE, DISTANCES, POSITIONS, RECURRENT, START, STEP, SUM
from attn_runtime.streams.steps import Cursor, Engine


def _as_the_user_sees(entry: Signature) -> Signature:
    prefix = f"{entry.name}/"
    given, made = (
        tuple(replace(spec, name=spec.name[len(prefix) :]) for spec in side if spec.name.startswith(prefix))
        for side in (entry.inputs, entry.outputs)
    )
    return Signature(given, made, 1, tuple(axis for axis in entry.axes if axis.name != CACHE))


def sequence_inputs(manifest: Manifest) -> list[TensorSpec]:
    """Those of the model's inputs that a stream is fed. The others come whole."""
    names = {spec.name for entry in manifest.entries if entry.name == STEP for spec in entry.inputs}
    return [spec for spec in manifest.signature.inputs if f"{STEP}/{spec.name}" in names]


def stream_length(manifest: Manifest) -> int:
    return manifest.signature.shape(sequence_inputs(manifest)[0], 1, manifest.signature.graphs[-1])[1]


def _validated(signature: Signature, given: Any) -> tuple[Arrays, Lengths]:
    arrays, rows, lengths = inputs.validate(signature, given)
    if rows != 1:
        raise AttnError(f"got {rows} rows; a stream takes one sequence. Open a stream for each.")
    return arrays, lengths


def piece(arrays: Arrays, start: int, stop: int) -> Arrays:
    return {name: array[:, start:stop] for name, array in arrays.items()}


def _starts_again(step: Signature) -> bool:
    """Whether a window takes a new start, as neither positions nor running sums can slide."""
    if any(spec.name == POSITIONS for spec in step.inputs):
        return True
    kinds = {state.input.removeprefix("state/").rpartition("_")[0] for state in step.state}
    if {SUM, RECURRENT} <= kinds:
        raise AttnError(
            "this model cannot have a window: its running sum (cumsum) can forget only by starting again, "
            "which would drop its recurrent state too. Open the stream without one, and call reset() "
            "where it should forget."
        )
    return SUM in kinds


@dataclass
class _Sequence:
    """All that a stream knows. `reset` replaces it in one assignment."""

    given: Arrays  # the state that the start made
    outputs: Arrays
    cursor: Cursor
    recent: deque[Arrays]  # the inputs to start again from
    position: int = 0
    is_whole: bool = True  # False while steps change it, and so for good if they are interrupted


class Stream:
    """Streams of one model share its weights and nothing else. `Model.stream` explains the arguments."""

    limit: int | None  # how many positions it can take; None if there is no end

    def __init__(self, engine: Engine, given: Any = None, window: int | None = None) -> None:
        manifest = engine.manifest
        step, self._start = manifest.entry(STEP), manifest.entry(START)
        if step is None:
            raise AttnError("this bundle cannot stream. Export a causal model with --stream (stream=True).")
        length, reads = stream_length(manifest), {spec.name for spec in step.inputs}
        if window is not None and not (isinstance(window, Integral) and 2 <= window <= length):
            raise AttnError(
                f"window is {window!r}; expected a whole number from 2 to {length}, the model's length."
            )
        self._engine, self.signature, self._lock = engine, _as_the_user_sees(step), SafeLock()
        self._new_cursor = partial(Cursor, engine, step, length=length, room=int(window or length))
        self._restart_at = int(window) if window and _starts_again(step) else 0
        self.limit = length if window is None and reads & {POSITIONS, DISTANCES} else None
        self._sequence = self._empty({}, {})
        self.reset({} if given is None and self._start else given)

    @property
    def position(self) -> int:
        """How many positions it has taken."""
        return self._sequence.position

    @property
    def outputs(self) -> Arrays:
        """Those that depend only on the inputs that came whole."""
        return self._sequence.outputs

    def reset(self, given: Any = None) -> None:
        """Forget every position. The inputs that came whole stay, unless new ones are `given`."""
        self._lock.run(self._reset, given)

    def _reset(self, given: Any) -> None:
        old = self._sequence
        self._sequence = self._empty(old.given, old.outputs) if given is None else self._begun(given)

    def _empty(self, given: Arrays, outputs: Arrays) -> _Sequence:
        return _Sequence(given, outputs, self._new_cursor(given), deque(maxlen=self._restart_at // 2))

    def _begun(self, given: Any) -> _Sequence:
        if self._start is None:
            raise AttnError("every input of this model is a sequence. Give them to `feed`, and nothing here.")
        start, seen = self._start, _as_the_user_sees(self._start)
        arrays, lengths = _validated(seen, given)
        graph = seen.graph_for(lengths)
        arrays = arrays if graph == lengths else inputs.pad(seen, arrays, graph)
        made = self._engine.call(start, graph, {f"{START}/{name}": one for name, one in arrays.items()})
        return self._empty(
            {state.input: made[state.update] for state in start.state},
            {spec.name: made[f"{START}/{spec.name}"] for spec in seen.outputs},
        )

    def feed(self, given: Any) -> Arrays:
        """Take new positions, [1, n, ...] by name or as one bare array, and return their outputs."""
        return self._lock.run(self._take, given, True)

    def advance(self, given: Any) -> Arrays:
        """As `feed`, but return only the last position's outputs, which a language model does much faster."""
        return self._lock.run(self._take, given, False)

    def _take(self, given: Any, every: bool) -> Arrays:
        arrays, (count,) = _validated(self.signature, given)
        sequence = self._sequence
        if not sequence.is_whole:
            raise AttnError(
                "this stream was interrupted in the middle of a step, so what it remembers is incomplete. "
                "Call reset(), and feed the sequence again."
            )
        if self.limit is not None and sequence.position + count > self.limit:
            raise AttnError(
                f"the stream has {sequence.position} positions and got {count} more; its cache is full at "
                f"{self.limit}. Call reset(), open it with stream(window={self.limit}) to forget the "
                "oldest positions, or export with a larger --seq-len."
            )
        sequence.is_whole = False
        parts = list(deque(self._steps(sequence, arrays, count, every), maxlen=None if every else 1))
        sequence.position += count
        sequence.is_whole = True
        if not every:
            return {name: array[:, -1:] for name, array in parts[-1].items()}
        return parts[0] if len(parts) == 1 else inputs.concatenate(parts, axis=1)

    def _steps(self, sequence: _Sequence, arrays: Arrays, count: int, every: bool) -> Iterator[Arrays]:
        done = 0
        while done < count:
            if sequence.cursor.position == self._restart_at > 0:
                sequence.cursor = self._restarted(sequence)
            size = sequence.cursor.fitting(count - done, every)
            new = arrays if size == count else piece(arrays, done, done + size)
            made = sequence.cursor.step(new, size, done + size < count)
            if self._restart_at:  # copies, as the caller may use its array again
                sequence.recent += ({name: new[name][:, [at]] for name in new} for at in range(size))
            done += size
            yield {spec.name: made[f"{STEP}/{spec.name}"][:, :size] for spec in self.signature.outputs}

    def _restarted(self, sequence: _Sequence) -> Cursor:
        cursor, recent = self._new_cursor(sequence.given), inputs.concatenate(list(sequence.recent), axis=1)
        while waiting := len(sequence.recent) - cursor.position:
            size = cursor.fitting(waiting, every=False)
            cursor.step(piece(recent, cursor.position, cursor.position + size), size, size < waiting)
        return cursor
