"""Estimate what a model file adds to a process at its peak. The factors are measured."""

from __future__ import annotations

from attn_export.formats.model_file import ModelFile, Operator, Value


def memory_bytes(model: ModelFile, tokenizer: str | None = None) -> int:
    return 2 * model.bytes + sum(map(_peak_live_bytes, model.graphs))


def _peak_live_bytes(graph: tuple[Operator, ...]) -> int:
    last_read = {value: step for step, operator in enumerate(graph) for value in operator.inputs}
    live: set[Value] = set()
    size = peak = 0
    for step, operator in enumerate(graph):
        for value in (*operator.inputs, *operator.outputs):
            if value and not value.is_constant and value not in live:
                live.add(value)
                size += value.bytes
        peak = max(peak, size)
        for value in live.intersection(operator.inputs):
            if last_read[value] == step:
                live.remove(value)
                size -= value.bytes
    return peak
