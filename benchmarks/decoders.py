"""Language models beside llama.cpp. The exports get no data, as a user's first would."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from attn_export.boards.guest import guest_python, requirements_for
from attn_export.boards.systems import SYSTEMS
from attn_runtime.arrays import Array
from attn_runtime.interpreters.runtimes import FOR_FORMAT
from attn_runtime.tasks.tokenizer import Tokenizer
from attn_runtime.verify.measures import divergences
from benchmarks import arm
from benchmarks.contest import Entry
from benchmarks.corpus import sentences
from benchmarks.costs import timed_command
from benchmarks.decoding_worker import CONTEXTS, COUNTED, FLASH, opened, worker
from benchmarks.tables import Row
from benchmarks.workloads import BUILD, Workload

MODELS = [Workload(f"SmolLM2-{size}", f"HuggingFaceTB/SmolLM2-{size}-Instruct") for size in ("135M", "360M")]
PEERS = ("Q8_0", "Q4_0")
WORKER = "benchmarks.decoding_worker"
PASSAGES, PASSAGE_TOKENS, PROMPT_TOKENS = 4, 512, 128


def files_of(workload: Workload) -> list[tuple[str, str]]:
    onnx = [("onnx", "int8")] if workload is MODELS[0] else []
    return [("tflite", "int8"), ("tflite", "int4"), *onnx]


def exported(workload: Workload, format: str, precision: str) -> tuple[Path, Row]:
    """The bundle, and what its export took. An earlier run's is used again."""
    path = workload.folder / f"{format}-{precision}"
    if not (record := path.with_suffix(".json")).exists():
        words = (
            sys.executable,
            "-m",
            "attn_export",
            format,
            workload.source,
            f"--{precision}",
            "--out",
            path,
        )
        cost = timed_command(path.name, *words)[0]
        record.write_text(json.dumps({"export_s": cost["seconds"], "export_mb": cost["peak_mb"]}))
    return path, {"mb": Entry("", format, path).megabytes, **json.loads(record.read_text())}


def _contenders(workload: Workload) -> Iterator[tuple[str, Row]]:
    """The worker's name for each, and its row."""
    from benchmarks import llama_peer

    for format, precision in files_of(workload):
        path, cost = exported(workload, format, precision)
        yield str(path), {"model": workload.name, "file": f"{format} {precision}", **cost}
    for kind in PEERS:
        path = llama_peer.converted(workload.source, kind, workload.folder)
        for ending in ("", FLASH):
            row = {
                "model": workload.name,
                "file": f"llama.cpp {kind}{ending}",
                "mb": path.stat().st_size / 1e6,
            }
            yield f"{path}{ending}", row


def _agreement(name: str, passages: Array, expected: list[Array]) -> Row:
    """Each passage starts as a prompt, and goes on a token at a time."""
    writer, found, same = opened(name, 2), [], []
    for ids, wanted in zip(passages, expected, strict=True):
        writer.reset()
        pieces = np.split(ids, range(PROMPT_TOKENS, len(ids)))
        got = np.array([writer.logits(piece) for piece in pieces])
        found.append(divergences(wanted.astype(np.float64), got.astype(np.float64)))
        same.append(wanted.argmax(-1) == got.argmax(-1))
    return {"kl": f"{np.mean(found):.4f}", "same_top_token": f"{np.mean(same):.1%}"}


def _held_out(workload: Workload) -> tuple[Array, list[Array]]:
    """Passages that only this measurement reads, and the float model's logits after their prompts."""
    original = workload.original
    ids = Tokenizer(original.tokenizer or "").ids(" ".join(sentences()[500:]))
    passages = np.array(ids[: PASSAGES * PASSAGE_TOKENS], np.int32).reshape(PASSAGES, -1)
    logits = (original.expected({"input_ids": one[None]})["logits"] for one in passages)
    return passages, [one[0, PROMPT_TOKENS - 1 :] for one in logits]


def decoders() -> list[Row]:
    found: list[Row] = []
    for workload in MODELS:
        rows, held_out = dict(_contenders(workload)), _held_out(workload)
        for (name, row), rates in zip(rows.items(), worker("race", 1, *rows), strict=True):
            row |= rates | worker("memory", 1, name)
            if not name.endswith(FLASH):  # which gives the same answers
                row |= _agreement(name, *held_out)
            # Idle threads spin, so with two each engine has a process of its own.
            row |= {f"{key}_2_threads": rate for key, rate in worker("short_race", 2, name)[0].items()}
        found += rows.values()
    return found


def decoder_instructions() -> list[Row]:
    """Millions of Cortex-A76 instructions for each token, with the smaller model."""
    from benchmarks import llama_peer

    qemu, peer = arm.counting_qemu(), llama_peer.built_for_a76(BUILD.resolve() / "llama-a76")
    if not (qemu and peer):
        return [{"error": "needs micromamba, gcc and g++-aarch64-linux-gnu"}]
    paths = [str(Path.cwd()), str(Path("runtime").resolve()), str(peer)]
    start = (
        f"import sys; sys.path += {paths!r}; from benchmarks.decoding_worker import main; main(*sys.argv[1:])"
    )

    def counted(name: str, row: Row) -> Row:
        runtime = FOR_FORMAT["onnx" if row["file"].startswith("onnx") else "tflite"][0]
        with guest_python("pi5", "bookworm", requirements_for(runtime, SYSTEMS["bookworm"]), qemu) as python:
            words = [str(python), "-c", start, "count", "1", name]
            printed = subprocess.run(words, capture_output=True, text=True, check=True).stderr
        prompt, _, writing = (int(one) / 1e6 for one in re.findall(r"ICOUNT (\d+)", printed)[-3:])
        return {"file": row["file"], "prompt": prompt / CONTEXTS[0], "writing": writing / COUNTED}

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(counted, *zip(*_contenders(MODELS[0]), strict=True)))
