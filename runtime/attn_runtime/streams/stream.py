"""A stream: one sequence, fed to a causal model a few positions at a time."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.hops import Hops
from attn_runtime.bundle.signature import Lengths, Signature, TensorSpec
from attn_runtime.device.locks import SafeLock
from attn_runtime.errors import AttnError
from attn_runtime.interpreters.cache import KVCache
from attn_runtime.streams.names import NEW_DISTANCES, POSITIONS, RECURRENT, START, STEP, SUM
from attn_runtime.streams.readings import as_hops, completed, length_of, padded, piece
from attn_runtime.streams.steps import StepRunner


def _ungrouped(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=spec.shape[:2] + spec.shape[3:])


def _public_signature(entry: Signature) -> Signature:
    """The model's own tensors under their own names, without the state and the positions."""
    prefix = f"{entry.name}/"
    given, made = (
        tuple(replace(spec, name=spec.name[len(prefix) :]) for spec in side if spec.name.startswith(prefix))
        for side in (entry.inputs, entry.outputs)
    )
    if (hops := entry.hops) and hops.size > 1:
        fine = {name for name, pace in hops.sequences.items() if pace.stride < hops.size}
        given = tuple(map(_ungrouped, given))
        made = tuple(_ungrouped(spec) if spec.name in fine else spec for spec in made)
    return Signature(given, made, 1, entry.axes[:1] if entry.name == STEP else entry.axes)


def _validated(signature: Signature, given: Any) -> tuple[Arrays, Lengths]:
    arrays, rows, lengths = inputs.validate(signature, given)
    if rows != 1:
        raise AttnError(f"got {rows} rows; a stream takes one sequence. Open a stream for each.")
    return arrays, lengths


def _needs_restarts(step: Signature) -> bool:
    """Whether a full window has to start again from its later half. Positions and sums cannot slide."""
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


def _warm_up(hops: Hops | None) -> int:
    """How many hops pass before every output has a position."""
    paces = (*hops.sequences.values(), *hops.answers.values()) if hops else ()
    return max((hops.within(pace.first - 1) for pace in paces if hops), default=0)


def _window_in_hops(runner: StepRunner, window: Any) -> int:
    hops = runner.step_entry.hops
    least = max(_warm_up(hops) + 1, 2) * hops.size - hops.offset if hops else 2
    if not (isinstance(window, Integral) and least <= int(window) <= runner.readings):
        raise AttnError(
            f"window is {window!r}; expected a whole number from {least} to {runner.readings}, "
            "the model's length."
        )
    return hops.within(int(window)) if hops else int(window)


class _Rest(NamedTuple):
    """What a feed leaves besides the cache. An interrupted call makes it stale, as the cache moves on."""

    taken: int  # the hops before it
    readings: Arrays  # those that complete no hop yet
    answers: Arrays


class _Sequence(NamedTuple):
    """All that a stream knows. A reset or a restart replaces it in one assignment."""

    cache: KVCache
    outputs: Arrays  # of the start
    history: list[Arrays]  # each cached position's inputs, if the window restarts; any further ones are stale
    dropped: int = 0  # the positions that restarts have left behind
    rest: _Rest | None = None


class Stream:
    """Streams of one model share its weights and nothing else. `Model.stream` explains the arguments.

    An interrupted call leaves it with some, all or none of the new positions, and `position` says how many.
    """

    limit: int | None  # how many positions it can take; None if there is no end

    def __init__(self, runner: StepRunner, given: Any = None, window: int | None = None) -> None:
        step = runner.step_entry
        self._window = runner.length if window is None else _window_in_hops(runner, window)
        self._runner, self.signature, self._lock = runner, _public_signature(step), SafeLock()
        self._hops, self._restarts = step.hops, window is not None and _needs_restarts(step)
        self._kept = max(self._window // 2, _warm_up(step.hops))  # by a restart
        is_limited = window is None and runner.input_names & {POSITIONS, NEW_DISTANCES}
        self.limit = runner.readings if is_limited else None
        self._layout: tuple[Any, ...] | None = None
        # Each output's name here and in the step, and whether it has a time axis.
        self._names = [
            (spec.name, f"{STEP}/{spec.name}", not step.hops or spec.name in step.hops.sequences)
            for spec in self.signature.outputs
        ]
        if given is None and runner.start_entry is None:
            self._sequence = self._empty({}, {})
        else:
            self._sequence = self._started({} if given is None else given)

    @property
    def position(self) -> int:
        """How many positions of its inputs it has taken."""
        taken, readings, _ = self._rest()
        hops = self._hops
        return max(taken * hops.size - hops.offset + length_of(readings), 0) if hops else taken

    def _rest(self) -> _Rest:
        cache, _, _, dropped, rest = self._sequence
        taken = dropped + cache.position
        return rest if rest and rest.taken == taken else _Rest(taken, {}, {})

    @property
    def outputs(self) -> Arrays:
        """Those that depend only on the inputs that came whole."""
        return self._sequence.outputs

    def feed(self, given: Any) -> Arrays:
        """Take new positions, [1, n, ...] by name or as one bare array, and return the outputs' new ones.

        An output without a time axis is the answer for the sequence so far. It is missing until there is one.
        """
        return self._lock.run(self._feed, given, True)

    def advance(self, given: Any) -> Arrays:
        """As `feed`, but return only the last position's outputs, which a language model does much faster."""
        return self._lock.run(self._feed, given, False)

    def trim(self, n: int) -> None:
        """Forget the last `n` positions, as if they had never been fed."""
        self._lock.run(self._trim, n)

    def reset(self, given: Any = None) -> None:
        """Forget every position. The inputs that came whole stay, unless new ones are `given`."""
        self._lock.run(self._reset, given)

    def copy(self) -> Stream:
        """Another stream that has taken the same positions, and goes on by itself."""
        return self._lock.run(self._copy)

    def _copy(self) -> Stream:
        twin, sequence = copy.copy(self), self._sequence
        twin._lock = SafeLock()
        twin._sequence = sequence._replace(
            cache=self._runner.copy_of(sequence.cache), history=list(sequence.history)
        )
        return twin

    def _reset(self, given: Any) -> None:
        old = self._sequence
        self._sequence = (
            self._empty(old.cache.constants, old.outputs) if given is None else self._started(given)
        )

    def _empty(self, constants: Arrays, outputs: Arrays) -> _Sequence:
        return _Sequence(self._runner.new_cache(constants, self._window), outputs, [])

    def _started(self, given: Any) -> _Sequence:
        """Run the part of the model that reads only the inputs that come whole."""
        start = self._runner.start_entry
        if start is None:
            raise AttnError("every input of this model is a sequence. Give them to `feed`, and nothing here.")
        public = _public_signature(start)
        arrays, lengths = _validated(public, given)
        graph = public.graph_for(lengths)
        arrays = arrays if graph == lengths else inputs.pad(public, arrays, graph)
        made = self._runner.call(start, graph, {f"{START}/{name}": one for name, one in arrays.items()})
        return self._empty(
            {state.input: made[state.update] for state in start.state},
            {spec.name: made[f"{START}/{spec.name}"] for spec in public.outputs},
        )

    def _trim(self, n: Any) -> None:
        if isinstance(n, bool) or not isinstance(n, Integral) or not 0 <= int(n) <= self.position:
            raise AttnError(
                f"cannot trim {n!r} positions; expected a whole number from 0 to {self.position}."
            )
        if n and self._hops and self._hops.size > 1:
            raise AttnError(
                "this stream cannot be trimmed: it has a stride. Call reset(), and feed what is to stay."
            )
        cache = self._sequence.cache
        if self._sequence.dropped and int(n) > (most := cache.position - self._kept):
            raise AttnError(
                f"cannot trim {n} positions: the stream's window started again {most} positions ago, and "
                "what it held before is gone. Call reset(), and feed the positions to keep."
            )
        if n:
            cache.trim(int(n))

    def _checked(self, given: Any) -> tuple[Arrays, int]:
        """Arrays that are laid out as the last clean ones were need only their values checked."""
        named = given if type(given) is dict else {self.signature.inputs[0].name: given}
        layout = inputs.layout_of(named)
        if layout and layout == self._layout:
            for spec in self.signature.inputs:
                inputs.require_sound(spec, named[spec.name])
            return named, length_of(named)
        arrays, (count,) = _validated(self.signature, given)
        self._layout = inputs.layout_of(arrays)
        return arrays, count

    def _feed(self, given: Any, every: bool) -> Arrays:
        arrays, count = self._checked(given)
        if self.limit is not None and self.position + count > self.limit:
            raise AttnError(
                f"the stream has {self.position} positions and got {count} more; its cache is full at "
                f"{self.limit}. Call reset(), open it with stream(window={self.limit}) to forget the "
                "oldest positions, or export with a larger --seq-len."
            )
        if self._hops:
            return self._feed_hops(self._hops, arrays, count, every)
        parts = list(deque(self._steps(arrays, count, every), maxlen=None if every else 1))
        if not every:
            return {name: array[:, -1:] for name, array in parts[-1].items()}
        return parts[0] if len(parts) == 1 else inputs.concatenate(parts, axis=1)

    def _feed_hops(self, hops: Hops, arrays: Arrays, count: int, every: bool) -> Arrays:
        before, (taken, waiting, answers), size = self.position, self._rest(), hops.size
        if waiting:
            arrays = inputs.concatenate([waiting, arrays], axis=1)
        elif hops.offset and not before:
            arrays = padded(arrays, hops.offset, 0)
        after, (whole, left) = before + count, divmod(length_of(arrays), size)
        waiting = {name: one[:, -left:].copy() for name, one in arrays.items()} if left else {}
        parts = list(self._steps(as_hops(piece(arrays, 0, -left) if left else arrays, size), whole, True))
        if parts:
            answers = {name: parts[-1][name] for name, pace in hops.answers.items() if after >= pace.first}
        start = max(before, after - left)
        if left and any(pace.count(start) < pace.count(after) for pace in hops.sequences.values()):
            # A faster output has a new position already. Its hop is run again when it is whole.
            parts += self._steps(as_hops(padded(waiting, 0, size - left), size), 1, True, keeps=False)
        self._sequence = self._sequence._replace(rest=_Rest(taken + whole, waiting, answers))
        outputs = {}
        for spec in self.signature.outputs:
            if spec.name in answers:
                outputs[spec.name] = answers[spec.name].copy()
            elif (pace := hops.sequences.get(spec.name)) and parts:
                steps = np.concatenate([part[spec.name] for part in parts], 1)
                new = completed(hops, pace, steps, taken, before, after)
                outputs[spec.name] = new if every else new[:, -1:]
            elif pace:
                outputs[spec.name] = np.zeros((1, 0, *spec.shape[2:]), spec.dtype)
        return outputs

    def _steps(self, arrays: Arrays, count: int, every: bool, keeps: bool = True) -> Iterator[Arrays]:
        done = 0
        while done < count:
            if self._restarts and self._sequence.cache.position == self._window:
                self._sequence = self._restarted(self._sequence)
            cache, _, history, _, _ = self._sequence
            room = self._window - cache.position if self._restarts else count
            size = self._runner.chunk_size(cache, min(count - done, room), every)
            new = arrays if size == count else piece(arrays, done, done + size)
            if self._restarts:  # copies, as the caller may use its array again
                history[cache.position :] = [{name: new[name][:, [at]] for name in new} for at in range(size)]
            made = self._runner.step(cache, new, size, done + size < count, keeps)
            done += size
            yield {
                name: made[own][:, :size] if has_time else made[own] for name, own, has_time in self._names
            }

    def _restarted(self, full: _Sequence) -> _Sequence:
        history = full.history[-self._kept :]
        cache, recent = (
            self._runner.new_cache(full.cache.constants, self._window),
            inputs.concatenate(history, 1),
        )
        while waiting := len(history) - cache.position:
            size = self._runner.chunk_size(cache, waiting, every=False)
            self._runner.step(
                cache, piece(recent, cache.position, cache.position + size), size, size < waiting
            )
        return full._replace(cache=cache, history=history, dropped=full.dropped + self._window - len(history))
