"""Estimate what a model file adds to a process at its peak. The factors are measured."""

from attn_export.formats.model_file import ModelFile, Operator, Value
from attn_runtime.interpreters.tflite_file import MIN_MAPPED_BYTES

_LOOK_UPS = ("GATHER", "Gather", "EMBEDDING_LOOKUP")
_EXPANDING = ("DEQUANTIZE", "Cast")
_ONNX_COPIES = 2  # while it loads: the parsed model and the session's tensors
# Bytes in memory for each byte of tokenizer.json.
_UNIGRAM, _OTHER_TOKENIZERS = 42, 28


def _weights(graph: tuple[Operator, ...]) -> tuple[int, int]:
    """The bytes of weights that are packed as they are, and of floats first made of narrower ones."""
    packed = expanded = 0
    for operator in graph:
        constants = [value for value in operator.inputs if value and value.is_constant]
        if operator.kind in _EXPANDING:
            expanded += sum(4 * value.count for value in constants)
        elif operator.kind not in _LOOK_UPS:
            packed += sum(value.bytes for value in constants)
    return packed, expanded


def memory_bytes(
    model: ModelFile, tokenizer: str | None = None, is_free: bool = False, grows: bool = False
) -> int:
    """For one call at the longest length, or one stream with a full cache; with a short one if it `grows`."""
    text = tokenizer or ""
    reading = len(text.encode()) * (_UNIGRAM if '"Unigram"' in text else _OTHER_TOKENIZERS)
    live, weights = (
        (min if grows else max)(map(peak_live_bytes, model.graphs)),
        list(map(_weights, model.graphs)),
    )
    if model.format == "tflite":  # a static file has its shortest graph loaded too
        loaded = 2 if model.signatures[1:] and not is_free else 1
        running = loaded * max(map(sum, weights)) + live + reading
        # A large file's copy is gone before its weights are packed.
        return max(model.bytes, running) if model.bytes >= MIN_MAPPED_BYTES else model.bytes + running
    expanded = sum(size for _, size in weights)
    return max(_ONNX_COPIES * model.bytes + expanded, model.bytes + expanded + live + reading)


def peak_live_bytes(graph: tuple[Operator, ...]) -> int:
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
