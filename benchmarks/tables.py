"""Rows of measurements as Markdown tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, geometric_mean
from typing import Any

from attn_runtime.interpreters.runtimes import LITERT, ONNXRUNTIME, TFLITE_RUNTIME

Row = dict[str, Any]
TITLES = {LITERT: "LiteRT", ONNXRUNTIME: "ORT", TFLITE_RUNTIME: "2.14"}
# On AVX2, ORT's int8 weights are the faster and its uint8 weights the more accurate. Ours faces both.
_STOCK = {LITERT: ("TFLite dynamic", "TFLite dynamic"), ONNXRUNTIME: ("ORT dynamic", "ORT dynamic uint8")}
_FLOAT = {LITERT: "TFLite float", ONNXRUNTIME: "ONNX float"}
USABLE_DB = 12.0  # a file under this returns noise, so it is no peer
_FORMATS = {
    "snr_db": ".1f",
    "mean_cosine": ".5f",
    "min_cosine": ".5f",
    "load_ms": ".0f",
    "peak_mb": ".0f",
    "top1_agreement": ".1%",
}
_HEADINGS = {
    "snr_db": "SNR dB",
    "ms_1": "ms",
    "ms_2": "ms, 2 threads",
    "mb": "MB",
    "pi3": "A53",
    "pi4": "A72",
    "pi5": "A76",
}


def markdown(rows: Sequence[Row], columns: Iterable[str] = ()) -> str:
    keys = list(columns) or list(dict.fromkeys(key for row in rows for key in row))

    def cell(row: Row, key: str) -> str:
        value = row.get(key, row.get("error", "") if key == "snr_db" else "")
        if isinstance(value, float):
            return format(value, _FORMATS.get(key, ".0f" if value >= 1000 else ".3g"))
        return str(TITLES.get(str(value), value))

    lines = [
        [_HEADINGS.get(key, key.replace("_", " ").replace(" mb", " MB")) for key in keys],
        ["---"] * len(keys),
    ]
    return "\n".join(
        "| " + " | ".join(line) + " |" for line in lines + [[cell(row, key) for key in keys] for row in rows]
    )


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def averaged(rows: Iterable[Row]) -> list[Row]:
    """Over the workloads: the mean of decibels and memory, the geometric mean of the rest."""
    result = []
    for (runtime, file), group in grouped(rows, "runtime", "file").items():
        working = [row for row in group if "error" not in row]
        row = {"runtime": runtime, "file": file} | ({} if working else {"error": group[0]["error"]})
        for key in ("snr_db", "ms_1", "ms_2", "mb", "added_mb", "load_ms", "share_of_peak"):
            mean: Callable[[Any], float] = fmean if key in ("snr_db", "added_mb") else geometric_mean
            if working and key in working[0]:
                row[key] = mean([one[key] for one in working])
        result.append(row)
    return result


def against_stock(rows: Iterable[Row]) -> list[Row]:
    """For each workload and current interpreter, ours against stock dynamic int8 and against equals."""
    result = []
    for (runtime, workload), group in sorted(
        grouped(rows, "runtime", "workload").items(), key=lambda item: item[0][0]
    ):
        if runtime not in _STOCK:
            continue
        files = {row["file"]: row for row in group if "error" not in row}
        mine, (fast, accurate) = files.pop("ours"), (files[name] for name in _STOCK[runtime])
        equal = min(
            (row for row in files.values() if row["snr_db"] >= mine["snr_db"]), key=lambda row: row["ms_1"]
        )
        row = {"runtime": runtime, "workload": workload, "snr_db": mine["snr_db"]}
        row |= {"dB over stock": f"{mine['snr_db'] - accurate['snr_db']:+.1f}", "ms_1": mine["ms_1"]}
        row["time against stock"] = f"{mine['ms_1'] / fast['ms_1']:.2f}x"
        if "ms_2" in mine:
            row["with 2 threads"] = f"{mine['ms_2'] / fast['ms_2']:.2f}x"
        row["speed over the fastest as accurate"] = f"{equal['ms_1'] / mine['ms_1']:.2f}x ({equal['file']})"
        row["added MB (float's)"] = f"{mine['added_mb']:.0f} ({files[_FLOAT[runtime]]['added_mb']:.0f})"
        result.append(row)
    return result


def with_share_of_peak(rows: Iterable[Row], peak: Sequence[Row], side: int) -> list[Row]:
    """Add the time that the products alone would take at the best measured rates, over the time taken."""
    rates = {
        is_float: side**3 / min(row["ms_1"] for row in peak if ("float" in row["file"]) == is_float)
        for is_float in (True, False)
    }
    result = []
    for row in rows:
        width = 384 if row["workload"].startswith("MiniLM") else 768
        is_float = "float" in row["file"] or row["file"] == "ORT optimizer"
        ideal = 4 * 128 * width**2 / rates[is_float] + 2 * 128**2 * width / rates[True]
        result.append(row | ({"share_of_peak": ideal / row["ms_1"]} if "ms_1" in row else {}))
    return result


def against_best(rows: Iterable[Row]) -> list[Row]:
    """Whole models, with each figure against the peer's setting that is best by that figure.

    Last come each interpreter's geometric means, over the models that have such a peer.
    """
    result = []
    for (runtime,), own in grouped(rows, "runtime").items():
        ratios = defaultdict(list)
        for (workload,), (mine, *others) in grouped(own, "workload").items():
            row = {"runtime": runtime, "model": workload, "ms_1": mine["ms_1"], "snr_db": mine["snr_db"]}
            working = [one for one in others if "error" not in one and one["snr_db"] > USABLE_DB]
            floats = [one for one in working if "float" in one["file"]]
            int8 = [one for one in working if one not in floats]
            row["dB over int8"] = (
                f"{mine['snr_db'] - max(one['snr_db'] for one in int8):+.1f}" if int8 else ""
            )
            for title, key, peers in (
                ("size against int8", "mb", int8),
                ("time against float", "ms_1", floats),
                ("time against int8", "ms_1", int8),
                ("A76 against float", "pi5", floats),
                ("A76 against int8", "pi5", int8),
            ):
                if peers and key in mine:
                    ratios[title].append(mine[key] / min(one[key] for one in peers))
                    row[title] = f"{ratios[title][-1]:.2f}x"
            row["fastest int8"] = min(int8, key=lambda one: one["ms_1"])["file"] if int8 else "none runs"
            result.append(row)
        means = {title: f"{geometric_mean(found):.2f}x of {len(found)}" for title, found in ratios.items()}
        result.append({"runtime": runtime, "model": "geometric mean", **means})
    return result
