"""LSTM and GRU. One product serves the inputs of all steps, and short sequences are unrolled."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tracing import Recording, Use
from attn_export.quantize.plan import Plan, Projection
from attn_export.quantize.statistics import Moments
from attn_export.quantize.weights import Linear
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Observer, Read, Site, real_rows, reason_to_skip

_STOCK = (keras.layers.LSTM, keras.layers.GRU)


class _StateRecorder(Dialect):
    def __init__(self) -> None:
        self.states: list[Tensor] = []

    def project(self, x: Tensor, projection: Projection, keep: Tensor | None = None) -> Tensor:
        if projection.is_balanced:
            self.states.append(x)
        return super().project(x, projection, keep)


@dataclass(frozen=True)
class RecurrentSite(Site):
    @classmethod
    def claim(cls, path: str, layer: Any, recording: Recording) -> Site | str | None:
        stock = next((one for one in _STOCK if isinstance(layer, one)), None)
        if stock is None:
            return None
        if stock is keras.layers.GRU and not layer.reset_after:
            return "it has reset_after=False"
        return reason_to_skip(layer, stock) or cls(path, layer)

    @property
    def names(self) -> tuple[str, ...]:
        return (f"{self.path}/input", f"{self.path}/recurrent")

    def masks_tokens(self, use: Use) -> bool:
        return True  # a step never sees a later one

    def reads(self, use: Use) -> Iterator[Read]:
        x, cell = use.first_input, self.layer.cell
        steps = math.prod(x.shape[:2])
        yield Read(self.names[0], x, steps * math.prod(cell.kernel.shape))
        work = steps * math.prod(cell.recurrent_kernel.shape)
        yield Read(self.names[1], keras.tree.flatten(use.result)[0], work, is_direct=False, is_one_token=True)

    def observe(
        self,
        observer: Observer,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = None,
    ) -> None:
        observer.add(self.names[0], real_rows(sequences, keras.tree.flatten(mask)[0], observer.mask))
        recorder = _StateRecorder()
        self.run(self.draft({}), recorder, sequences, initial_state, mask)
        observer.add(self.names[1], real_rows(np.concatenate(recorder.states)))

    def draft(self, seen: Mapping[str, Moments]) -> Plan:
        cell, (given, recurrent) = self.layer.cell, self.names
        biases = [None] if cell.bias is None else np.atleast_2d(cell.bias)  # a GRU has one for each kernel
        state = Projection.of(
            recurrent, Linear.of(cell.recurrent_kernel, biases[1] if len(biases) > 1 else None), seen
        )
        # The state lies within -1 and 1, so it has no loud channels to deal with.
        return Plan(
            {
                given: Projection.of(given, Linear.of(cell.kernel, biases[0]), seen),
                recurrent: replace(state, is_balanced=True),
            }
        )

    def _next(self, given: Sequence[Tensor], recurrent: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """The states after one step; the first is also the output. Few operations keep the file small."""
        activate, gate, units = self.layer.activation, self.layer.recurrent_activation, self.layer.units
        if len(states) == 2:
            summed = given[0] + recurrent
            input_gate, forget_gate, _, output_gate = tf.split(gate(summed), 4, -1)
            cell_state = forget_gate * states[1] + input_gate * activate(summed[..., 2 * units : 3 * units])
            return [output_gate * activate(cell_state), cell_state]
        back = tf.split(recurrent, 3, -1)
        candidate = activate(given[2] + gate(given[1] + back[1]) * back[2])
        return [candidate + gate(given[0] + back[0]) * (states[0] - candidate)]

    def run(
        self,
        plan: Plan,
        dialect: Dialect,
        sequences: Tensor,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = None,
    ) -> Any:
        inputs, recurrent = (plan.projections[name] for name in self.names)
        units, is_lstm = self.layer.units, isinstance(self.layer, keras.layers.LSTM)
        zeros = [tf.zeros([sequences.shape[0], units])] * (2 if is_lstm else 1)
        start = zeros if initial_state is None else keras.tree.flatten(initial_state)

        def advance(dialect: Dialect, given: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
            after = self._next(given, dialect.project(states[0], recurrent), states)
            return [after[0], *after]

        given = dialect.project(sequences, inputs)
        parts = [given] if is_lstm else tf.split(given, 3, -1)
        return run_recurrence(self.layer, dialect, advance, parts, start, mask, units, recurrent.kernel.size)


def run_recurrence(
    layer: Any,
    dialect: Dialect,
    advance: Callable[[Dialect, Sequence[Tensor], Sequence[Tensor]], list[Tensor]],
    sequences: Sequence[Tensor],
    start: Sequence[Tensor],
    mask: Any,
    width: int,
    weights: int,
) -> Any:
    """What Keras's RNN does around its cell. `advance` gives an output of this `width`, then the states."""
    mask = keras.tree.flatten(mask)[0]
    by_step = [tf.transpose(one, [1, 0, 2]) for one in sequences]
    if mask is not None:
        by_step.append(tf.transpose(tf.cast(mask, tf.float32))[..., None])
    by_step = [tf.reverse(one, [0]) for one in by_step] if layer.go_backwards else by_step

    def step(dialect: Dialect, before: Sequence[Tensor], now: Sequence[Tensor]) -> list[Tensor]:
        after = advance(dialect, now[: len(sequences)], before[1:])
        if mask is None:
            return after
        kept = [0.0 if layer.zero_output_for_mask else before[0], *before[1:]]
        return [old + now[-1] * (new - old) for old, new in zip(kept, after, strict=True)]

    outputs, last = dialect.recur(step, by_step, [tf.zeros([sequences[0].shape[0], width]), *start], weights)
    result = outputs if layer.return_sequences else last[0]
    return (result, *last[1:]) if layer.return_state else result
