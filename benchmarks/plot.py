"""Error against latency, for the README."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from attn_runtime.interpreters.runtimes import LITERT, ONNXRUNTIME
from benchmarks.tables import TITLES, Row

_FLOOR_PERCENT = 0.3  # float's error is far below the picture


def draw(rows: Sequence[Row], core: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axis, runtime in zip(figure.subplots(1, 2, sharey=True), (LITERT, ONNXRUNTIME), strict=True):
        own = [row for row in rows if row["runtime"] == runtime]
        for row, marker in zip(own, "*osD^vP<>X", strict=False):
            error, is_ours = max(100 * 10 ** (-row["snr_db"] / 20), _FLOOR_PERCENT), row["file"] == "ours"
            style = {"s": 260, "color": "#c53030"} if is_ours else {"s": 50, "alpha": 0.75}
            axis.scatter(
                row["ms_1"],
                error,
                marker=marker,
                label="attn-export --int8" if is_ours else row["file"],
                **style,
            )
        axis.set(title=TITLES[runtime], xlabel=f"ms on one x86 core ({core})", yscale="log", xlim=(0, None))
        axis.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
        axis.legend(fontsize=8, loc="upper left")
        axis.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("output error (float is drawn at the floor)")
    figure.suptitle(
        "Six trained attention layers at length 128: lower and further left is better", fontsize=11
    )
    figure.savefig(path, dpi=110)
