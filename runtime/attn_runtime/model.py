"""A loaded bundle."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from attn_runtime import device, inputs, preferences, runtimes
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle import Bundle
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import open_interpreter
from attn_runtime.manifest import TOKENIZER_FILE, Variant
from attn_runtime.text import TEXT_INPUTS, Tokenizer

MAX_THREADS = 256
MAX_CLIPPED = 0.01  # of an integer-only input's energy; more would leave under 20 dB before the model starts


class Model:
    """Runs one model file of a bundle. Any number of threads may call it."""

    def __init__(self, bundle: Bundle, variant: Variant, runtime: str | None, threads: int) -> None:
        if not 1 <= threads <= MAX_THREADS:
            raise AttnError(f"got {threads} threads; expected 1 to {MAX_THREADS}.")
        self.bundle, self.variant, self.threads = bundle, variant, threads
        self.signature, self.task = bundle.manifest.signature, bundle.manifest.task
        self.runtime = runtimes.choose(variant.runtimes, runtime)
        available = device.available_memory()
        if variant.memory_bytes > available:  # tflite-runtime would crash instead of saying so
            raise AttnError(
                f"the model needs about {variant.memory_bytes >> 20} MiB and {available >> 20} MiB are free. "
                "Export it with a smaller --seq-len or --batch, or with --no-attention-weights."
            )
        self._interpreter = open_interpreter(self.runtime, bundle.read(variant.file), threads)

    def run(self, given: Any) -> Arrays:
        """Map inputs by name (or one bare array) with any number of rows to outputs by name."""
        signature = self.signature
        arrays, rows, length = inputs.validate(signature, given)
        static_length = inputs.graph_length(signature, length)
        if static_length != length:
            arrays = inputs.pad(signature.inputs, arrays, static_length)
        graph = signature.graph_name(static_length)
        if rows == signature.batch:
            outputs = self._invoke(graph, arrays)
        else:
            outputs = self._invoke_in_batches(graph, arrays, rows)
        return outputs if static_length == length else inputs.trim(signature.outputs, outputs, length)

    def embed(self, texts: Sequence[str], *, truncate: bool = False) -> Array:
        """Embeddings [texts, width]. A text past the longest length is an error unless `truncate`."""
        return self._run_texts("embedding", texts, truncate)

    def classify(self, texts: Sequence[str], *, truncate: bool = False) -> list[tuple[str, float]]:
        """Each text's likeliest label and its probability."""
        logits = self._run_texts("classification", texts, truncate).astype(np.float64)
        if logits.shape[1] == 1 or self.task.preprocessing.get("multi_label"):
            scores = 0.5 + 0.5 * np.tanh(logits / 2)  # the sigmoid, without overflow
        else:
            scores = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        return [(self.task.labels[best], float(row[best])) for row, best in zip(scores, logits.argmax(1))]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if TOKENIZER_FILE not in self.bundle.manifest.files:
            raise AttnError("this bundle has no tokenizer, so it cannot take text. Pass arrays to `run`.")
        return Tokenizer(self.bundle.read(TOKENIZER_FILE).decode())

    def _run_texts(self, kind: str, texts: Sequence[str], truncate: bool) -> Array:
        if self.task.kind != kind:
            raise AttnError(f"this bundle's task is {self.task.kind}, not {kind}. Use `run` for raw outputs.")
        if len(next(spec.shape for spec in self.signature.outputs if spec.name == self.task.output)) != 2:
            raise AttnError(
                "this bundle answers for each token, not each text. Use `tokenizer.encode` and `run`."
            )
        if isinstance(texts, str):
            raise AttnError("got one string; expected a list of strings. Write [text].")
        signature = self.signature
        samples = [
            self.tokenizer.encode(text, signature.lengths[-1], truncate, label=f"text {number}")
            for number, text in enumerate(texts, 1)
        ]
        groups: dict[int, list[int]] = {}
        for index, sample in enumerate(samples):
            groups.setdefault(inputs.graph_length(signature, sample["input_ids"].shape[1]), []).append(index)
        output = next(spec for spec in signature.outputs if spec.name == self.task.output)
        given = tuple(spec for spec in signature.inputs if spec.name in TEXT_INPUTS)
        results = np.empty(output.sized(len(samples), 0), np.float32)
        for length, indices in groups.items():
            padded = [inputs.pad(given, samples[index], length) for index in indices]
            results[indices] = self.run(inputs.concatenate(padded))[output.name]
        return results

    def _invoke_in_batches(self, graph: str, arrays: Arrays, rows: int) -> Arrays:
        batch = self.signature.batch
        outputs: Arrays = {}
        for start in range(0, rows, batch):
            chosen = np.minimum(np.arange(start, start + batch), rows - 1)  # the last row fills the batch
            for name, part in self._invoke(graph, inputs.take_rows(arrays, chosen)).items():
                if name not in outputs:
                    outputs[name] = np.empty((rows, *part.shape[1:]), part.dtype)
                outputs[name][start : start + batch] = part[: rows - start]
        return outputs

    def _invoke(self, graph: str, arrays: Arrays) -> Arrays:
        grids = self.variant.quantization
        if grids:
            arrays = arrays | {"x": _quantize(arrays, *grids["x"])}
        outputs = self._interpreter(graph, arrays)
        if grids:
            outputs = {name: _dequantize(array, *grids[name]) for name, array in outputs.items()}
        return {spec.name: outputs[spec.name] for spec in self.signature.outputs}


def _quantize(arrays: Arrays, scale: float, zero_point: int) -> Array:
    array = arrays["x"] * (arrays["mask"][..., None] != 0) if "mask" in arrays else arrays["x"]
    steps = np.rint(array / np.float32(scale)) + np.float32(zero_point)
    clipped: Array = np.clip(steps, -128, 127)
    lost = steps - clipped
    if np.vdot(lost, lost) > MAX_CLIPPED * np.vdot(array, array) / scale**2:
        raise AttnError(
            f"input 'x' spans {array.min():g} to {array.max():g}; this integer-only model covers "
            f"{(-128 - zero_point) * scale:g} to {(127 - zero_point) * scale:g}. "
            "Calibrate on data like this, or export with --int8."
        )
    return clipped.astype(np.int8)


def _dequantize(array: Array, scale: float, zero_point: int) -> Array:
    return (array.astype(np.float32) - np.float32(zero_point)) * np.float32(scale)


def load(
    bundle: str | os.PathLike[str],
    *,
    runtime: str | None = None,
    threads: int | None = None,
    variant: str | None = None,
) -> Model:
    """Open a bundle. What is not given comes from `tune`, if it ran on this device."""
    opened = Bundle.open(bundle)
    chosen = preferences.Choice(opened.manifest.variant(variant).name, runtime, device.default_threads())
    tuned = preferences.recall(opened)
    if tuned and variant in (None, tuned.variant) and runtime in (None, tuned.runtime):
        chosen = tuned
    threads = chosen.threads if threads is None else threads
    return Model(opened, opened.manifest.variant(chosen.variant), chosen.runtime, threads)
