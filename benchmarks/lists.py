"""Child process: `FILE RUNTIME TOKENIZER ORDER` embeds 500 sentences on all cores, from text to vectors."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import attn_runtime
from attn_runtime.arrays import Array
from attn_runtime.device import system
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.backends import open_interpreter
from benchmarks.corpus import sentences

BATCH, ROUNDS = 32, 9


def _published(file: Path, bundle: str, is_sorted: bool) -> Callable[[list[str]], Array]:
    run = open_interpreter(runtimes.ONNXRUNTIME, file.read_bytes(), system.default_threads())
    encode = attn_runtime.load(bundle).tokenizer.encode

    def embed(texts: list[str]) -> Array:
        rows = [encode(text, 256, False)["input_ids"][0] for text in texts]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]) * is_sorted)
        results = np.empty((len(rows), 384), np.float32)
        for start in range(0, len(rows), BATCH):
            chosen = order[start : start + BATCH]
            ids = np.zeros((len(chosen), max(len(rows[index]) for index in chosen)), np.int64)
            for row, index in zip(ids, chosen, strict=True):
                row[: len(rows[index])] = rows[index]
            mask = (ids != 0).astype(np.int64)
            hidden = run("", {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            results[chosen] = np.einsum("bt,btw->bw", mask.astype(np.float32), hidden["last_hidden_state"])
        return results / np.linalg.norm(results, axis=1, keepdims=True)

    return embed


def _memory(bundle: str, runtime: str) -> dict[str, float]:
    """What loading, and one call at every length, adds on one thread. The tokenizer is left out."""
    __import__(runtimes.MODULES[runtime])
    Path("/proc/self/clear_refs").write_text("5")
    before, began = system.peak_memory(), time.perf_counter()
    model = attn_runtime.load(bundle, runtime=runtime, threads=1)
    load_ms = 1e3 * (time.perf_counter() - began)
    for length in range(model.signature.lengths[-1], 1, -1 if runtime != runtimes.TFLITE_RUNTIME else -16):
        model.run(np.ones((1, length), np.int32))
    return {"added_mb": (system.peak_memory() - before) / 1e6, "load_ms": load_ms}


def main(file: str, runtime: str, bundle: str, order: str) -> dict[str, float]:
    is_ours = Path(file).is_dir()
    found = _memory(file, runtime) if is_ours else {}
    texts, times = sentences(longest=40)[256:756], []
    embed = (
        attn_runtime.load(file, runtime=runtime).embed
        if is_ours
        else _published(Path(file), bundle, order == "sorted")
    )
    for _ in range(ROUNDS):
        began = time.perf_counter()
        embed(texts)
        times.append(time.perf_counter() - began)
    return {"ms_each": 1e3 * statistics.median(times) / len(texts), **found}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
