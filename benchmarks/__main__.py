"""`make bench [SUITES="layers ..."]`: measure, print Markdown, and keep the rows under build/bench."""

import json
import sys
from collections.abc import Callable, Iterator

from attn_runtime.device import system
from benchmarks import (
    chat,
    costs,
    decoders,
    integer_only,
    keywords,
    large_exports,
    plot,
    speech,
    streams,
    suites,
    tables,
    tasks,
    zoo,
)
from benchmarks.tables import Row, markdown
from benchmarks.workloads import BUILD, DEFAULT

_CONTESTS = (
    suites.peak,
    suites.layers,
    suites.others,
    suites.lengths,
    suites.precisions,
    suites.encoder,
    suites.lists,
    suites.keras_models,
    tasks.tasks,
    zoo.zoo,
    suites.instructions,
    streams.steps,
    keywords.spotters,
    keywords.validation,
    decoders.decoders,
    decoders.decoder_instructions,
    large_exports.large_exports,
    chat.chat,
    speech.speech,
    integer_only.integer_only,
    integer_only.integer_only_development,
)
SUITES: dict[str, Callable[[], list[Row]]] = {
    suite.__name__: suite for suite in (*_CONTESTS, costs.interfaces, costs.endurance, costs.models)
}


def _rows(name: str) -> list[Row]:
    file = BUILD / f"{name}.json"
    if not file.exists():
        rows = SUITES[name]()
        file.write_text(json.dumps(rows, indent=1))
    return list(json.loads(file.read_text()))


def _tables(name: str) -> Iterator[str]:
    rows = _rows(name)
    if name == "layers":
        six = [row for row in rows if row["workload"] != DEFAULT.name]
        means = tables.averaged(tables.with_share_of_peak(six, _rows("peak"), suites.PEAK_SIDE))
        here = system.describe()
        plot.draw(
            means, f"{here.core}, {'with' if here.dot_product else 'no'} VNNI", BUILD / "error-latency.png"
        )
        yield markdown(
            means, ["runtime", "file", "snr_db", "ms_1", "ms_2", "mb", "added_mb", "load_ms", "share_of_peak"]
        )
    if name in ("layers", "others", "lengths"):
        yield markdown(tables.against_stock(rows))
    elif name == "keras_models":
        yield markdown(tables.against_best(rows))
        yield markdown(rows, ["runtime", "workload", "file", "snr_db", "ms_1", "pi5", "mb"])
    elif name == "precisions":
        yield markdown(tables.averaged(rows), ["runtime", "file", "snr_db", "ms_1", "mb"])
    elif name == "encoder":
        yield markdown(
            rows,
            ["runtime", "file", "mean_cosine", "min_cosine", "ms_1", "pi5", "mb", "added_mb", "load_ms"],
        )
    elif name == "instructions":
        yield markdown(
            sorted(rows, key=lambda row: row["runtime"]), ["runtime", "file", "snr_db", "pi3", "pi4", "pi5"]
        )
    else:
        yield markdown(rows, ["runtime", "file", "ms_1"] if name == "peak" else ())


def main(names: list[str]) -> None:
    if not set(names) <= set(SUITES):
        raise SystemExit(f"the suites are: {' '.join(SUITES)}")
    BUILD.mkdir(parents=True, exist_ok=True)
    print(system.describe())
    for name in names or SUITES:
        (BUILD / f"{name}.json").unlink(missing_ok=True)
        print(f"\n## {name}\n", *_tables(name), sep="\n\n", flush=True)


main(sys.argv[1:])
