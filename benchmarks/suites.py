"""The contests between files. Each suite returns rows, which `tables` turns into Markdown."""

import json
import shutil
import subprocess
import sys

import keras

from attn_runtime.interpreters.runtimes import FOR_FORMAT, LITERT, ONNXRUNTIME
from benchmarks import arm, peers
from benchmarks.contest import Row, contest, ours, stock
from benchmarks.workloads import DEFAULT, ENCODER, KERAS, LENGTHS, OTHERS, SIX, Workload

_CURRENT = (LITERT, ONNXRUNTIME)
_INT4 = [name for name in (*peers.TFLITE, *peers.ONNX) if "int4" in name]
_INT8 = [
    *("TFLite float", "TFLite dynamic", "TFLite full int8"),
    *("litert-quantizer dynamic", "litert-quantizer Hadamard", "litert-quantizer GPTQ"),
    *("ONNX float", "ORT dynamic", "ORT dynamic uint8", "ORT dynamic 7-bit", "ORT static"),
    *("ORT optimizer", "ORT optimizer dynamic"),
]
_WHOLE_MODELS = [
    *("TFLite float", "TFLite dynamic", "TFLite full int8"),
    *("ONNX float", "ORT dynamic", "ORT dynamic, products", "ORT dynamic uint8, products"),
    "ORT static, products",
]
# Calibrating a model with a loop crashes the stock tools, so only its unrolled form gets that.
_RECURRENT = [
    *("TFLite float", "TFLite dynamic", "ONNX float", "ORT dynamic"),
    *(name for name in (*peers.TFLITE, *peers.ONNX) if name.endswith("unrolled")),
]
_MAIN = [
    "TFLite float",
    "TFLite dynamic",
    "litert-quantizer Hadamard",
    "ONNX float",
    "ORT dynamic",
    "ORT dynamic uint8",
]


def layers() -> list[Row]:
    return [row for one in (DEFAULT, *SIX) for row in contest(one, ours(one) + stock(one, _INT8))]


def others() -> list[Row]:
    return [
        row for one in OTHERS for row in contest(one, ours(one) + stock(one, _MAIN), _CURRENT, threads=[1])
    ]


def lengths() -> list[Row]:
    return [row for one in LENGTHS for row in contest(one, ours(one) + stock(one, _MAIN), _CURRENT)]


def precisions() -> list[Row]:
    rows = []
    for one in SIX:
        entries = (
            ours(one)
            + ours(one, "ours, masked", padding_mask=True)
            + ours(one, "ours, no data", calibration=None)
        )
        for precision in ("fp16", "int4", "integer-only"):
            entries += ours(one, f"ours, {precision}", precision=precision)
        entries += ours(one, "ours, for pi5", ["onnx"], target="pi5")
        rivals = stock(one, ["TFLite dynamic", "TFLite full int8", "ORT dynamic uint8", "ORT static", *_INT4])
        rows += contest(one, entries + rivals, _CURRENT, threads=[1])
    return rows


def encoder() -> list[Row]:
    names = ["TFLite float, free length", "TFLite dynamic, free length", "TFLite dynamic, by length"]
    entries = ours(ENCODER) + stock(ENCODER, [*names, "published float", "published int8"])
    entries += stock(ENCODER, ["published, optimizer 7-bit"])
    return arm.with_a76(ENCODER, entries, contest(ENCODER, entries, threads=[1]))


def lists() -> list[Row]:
    mine, (published,) = ours(ENCODER), stock(ENCODER, ["published int8"])
    jobs = [(entry, FOR_FORMAT[entry.format][0], "as they come") for entry in mine]
    jobs += [(published, ONNXRUNTIME, order) for order in ("as they come", "sorted")]
    rows = []
    for entry, runtime, order in jobs:
        words = (sys.executable, "-m", "benchmarks.lists", entry.path, runtime, mine[0].path, order)
        printed = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout
        rows.append({"runtime": runtime, "file": entry.name, "order": order, **json.loads(printed)})
    return rows


def instructions() -> list[Row]:
    qemu, one = arm.counting_qemu(), SIX[1]
    if qemu is None:
        print("Counting ARM instructions needs micromamba and gcc; skipped.", file=sys.stderr)
        return []
    names = ["TFLite float", "TFLite full int8", "TFLite dynamic", "litert-quantizer Hadamard"]
    entries = ours(one) + ours(one, "ours, for pi5", target="pi5")
    return arm.count(one, entries + stock(one, [*names, "ONNX float", "ORT dynamic", "ORT static"]), qemu)


PEAK_SIDE = 1024


def peak() -> list[Row]:
    """One large matrix product, as the yardstick for what this core can do."""
    model = keras.Sequential([keras.Input((PEAK_SIDE, PEAK_SIDE)), keras.layers.Dense(PEAK_SIDE, name="y")])
    one = Workload("matrix product", model, calibrate=2, judge=2)
    return contest(
        one,
        stock(one, ["TFLite float", "TFLite dynamic", "ONNX float", "ORT dynamic"]),
        _CURRENT,
        threads=[1],
    )


def keras_models() -> list[Row]:
    rows = []
    for one in KERAS:
        shutil.rmtree(one.folder)  # training is not repeatable enough to mix one run's files with another's
        entries = ours(one) + stock(one, _RECURRENT if peers.recurrent_layers(one) else _WHOLE_MODELS)
        rows += arm.with_a76(one, entries, contest(one, entries, _CURRENT, threads=[1]))
    return rows
