"""What the product itself costs: time and memory of each interface, on small and large models."""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

import attn_export
import attn_runtime
from attn_runtime.arrays import Array
from attn_runtime.bundle import vectors
from attn_runtime.device import system
from attn_runtime.interpreters.runtimes import FOR_FORMAT
from benchmarks.contest import Row, ours
from benchmarks.corpus import photographs, sentences
from benchmarks.workloads import BERT, BUILD, MINILM, SIX, SST2

FOLDER = BUILD / "costs"
_TOOL = (sys.executable, "-m", "attn_export")
_PAGE = resource.getpagesize()


def _resident_bytes(pid: int | str) -> int:
    """Of a process and all its descendants."""
    try:
        children = [
            one for file in Path(f"/proc/{pid}/task").glob("*/children") for one in file.read_text().split()
        ]
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE
    except OSError:  # it has ended
        return 0
    return own + sum(map(_resident_bytes, children))


def timed_command(what: str, *words: object) -> tuple[Row, str]:
    print(f"Timing {what}", file=sys.stderr)
    with TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, words)), stdout=output)
        while process.poll() is None:
            peak = max(peak, _resident_bytes(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return {
            "what": what,
            "seconds": time.perf_counter() - began,
            "peak_mb": peak / 1e6,
        }, output.read().rstrip()


def _call(what: str, call: Callable[..., object], *args: object, **kwargs: object) -> Row:
    start = time.perf_counter()
    call(*args, **kwargs)
    return {"what": what, "seconds": time.perf_counter() - start}


def _saved(name: str, content: Array | list[str]) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        (FOLDER / name).write_text("\n".join(content))
    else:
        np.save(FOLDER / name, content)
    return FOLDER / name


def interfaces() -> list[Row]:
    text, x = (
        _saved("text.txt", sentences(longest=40)[:256]),
        np.concatenate([one["x"] for one in SIX[4].calibration]),
    )
    layer = [BERT, "--layer", 5, "--batch", 1, "--calibration"]
    rows = [timed_command("`--help`", *_TOOL, "--help")[0]]
    for count in (51, 512):  # the recorded activations, each with its own slight noise
        noise = np.random.default_rng(0).normal(0, 0.01, (count, *x.shape[1:])).astype(np.float32)
        data = _saved("layer.npy", x[np.arange(count) % len(x)] + noise)
        rows.append(
            timed_command(
                f"export a BERT-base layer, {count} samples",
                *_TOOL,
                "tflite",
                "--int8",
                *layer,
                data,
                "--out",
                FOLDER / "layer",
            )[0]
        )
    for format in FOR_FORMAT:
        for name, source in (("default", []), ("MiniLM", [MINILM, "--calibration", text])):
            bundle, label = FOLDER / f"{name}-{format}", f"{name}, {format}"
            rows.append(
                timed_command(f"export {label}", *_TOOL, format, "--int8", *source, "--out", bundle)[0]
            )
            rows.append(timed_command(f"`attn-export check` {label}", *_TOOL, "check", bundle)[0])
            rows.append(timed_command(f"`check.pyz` {label}", sys.executable, bundle / "check.pyz")[0])
            if source:
                rows.append(
                    timed_command(
                        f"`check.pyz run --text` {label}",
                        sys.executable,
                        bundle / "check.pyz",
                        "run",
                        "--text",
                        "a " * 120,
                    )[0]
                )
            attn_runtime.load(bundle)  # the interpreter's import is not part of these two
            rows.append(_call(f"`load()` {label}", attn_runtime.load, bundle))
            rows.append(_call(f"`check()` {label}", attn_runtime.check, bundle))
        options: dict[str, object] = {"format": format, "precision": "int8", "out": FOLDER / "api"}
        rows.append(_call(f"`export()` default, {format}", attn_export.export, **options))
    return rows


def endurance() -> list[Row]:
    """What `run` adds to the bare interpreter, and memory over 100,000 inferences."""
    rows = []
    for entry in ours(SIX[1]):
        model = attn_runtime.load(entry.path, threads=1)
        feed = vectors.unpack(SIX[1].vectors_file.read_bytes())[vectors.INPUT][0]
        bare = model.runner._open()
        ratios = [
            _call("run", model.run, feed)["seconds"] / _call("bare", bare, "serving_default", feed)["seconds"]
            for _ in range(500)
        ]
        with tempfile.TemporaryDirectory() as folder:
            small = attn_export.export(
                format=entry.format, precision="int8", d_model=64, padding_mask=True, out=f"{folder}/b"
            )
            model, x, peaks = attn_runtime.load(small.bundle, threads=1), np.ones((3, 7, 64), np.float32), []
            for count in (1000, 99_000):
                Path("/proc/self/clear_refs").write_text("5")
                for _ in range(count):
                    model.run(x)
                peaks.append(system.peak_memory())
        overhead, growth = 100 * (statistics.median(ratios) - 1), (peaks[1] - peaks[0]) / 1e6
        rows.append(
            {"format": entry.format, "run_adds_percent": overhead, "growth_mb_over_100000_runs": growth}
        )
    return rows


def models() -> list[Row]:
    """Large encoders: the export's own verdict, then agreement with float on data that it never saw."""
    prose = sentences(longest=40)
    jobs = {
        SST2: (_saved("text.txt", prose[:256]), _saved("new.txt", prose[256:756])),
        "google/vit-base-patch16-224": (
            _saved("images.npy", photographs(48, held_out=False)),
            _saved("new.npy", photographs(120, held_out=True)),
        ),
        "openai/whisper-tiny": (None, None),
    }
    rows = []
    for source, (calibration, new) in jobs.items():
        for format in FOR_FORMAT:
            data, bundle = ["--calibration", calibration] if calibration else [], FOLDER / "large"
            row, printed = timed_command(
                f"{source.partition('/')[2]}, {format}",
                *_TOOL,
                format,
                source,
                "--int8",
                *data,
                "--json",
                "--out",
                bundle,
            )
            model = json.loads(printed)["models"][0]
            parity = attn_export.check_data(bundle, new).parity if new else attn_runtime.check(bundle).parity
            row |= {
                "mb": model["bytes"] / 1e6,
                "float_sites": len(model["float_sites"]),
                "samples": parity.samples,
            }
            rows.append(row | {"snr_db": parity.worst_snr_db, **parity.task})
            shutil.rmtree(bundle)
    return rows
