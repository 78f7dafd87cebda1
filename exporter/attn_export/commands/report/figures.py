"""The report's pictures, as PNG data URLs."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from attn_runtime.arrays import Array

_BLUE, _GREY = "#2b6cb0", "#a0aec0"
_SHOWN_DB = 80  # float sites are exact, and would flatten every other bar


def _url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _plain(name: str) -> str:
    return name.replace("$", r"\$")  # matplotlib would read the text between two as a formula


def attention_maps(original: Array, converted: Array, heads: Mapping[str, int]) -> str:
    """A row for each chosen head of two [heads, queries, keys] arrays: before, after and the difference."""
    figure = Figure(figsize=(9, 2.7 * len(heads)), layout="constrained")
    for axes, (role, head) in zip(figure.subplots(len(heads), 3, squeeze=False), heads.items(), strict=True):
        top, difference = original[head].max(), converted[head] - original[head]
        reach = np.abs(difference).max() or 1e-9
        panels = (
            ("original", original[head], "viridis", 0, top),
            ("converted", converted[head], "viridis", 0, top),
            ("difference", difference, "RdBu_r", -reach, reach),
        )
        for axis, (title, values, colours, low, high) in zip(axes, panels, strict=True):
            figure.colorbar(axis.imshow(values, colours, vmin=low, vmax=high, aspect="auto"))
            axis.set(title=f"head {head} ({role}): {title}" if title == "original" else title, xlabel="key")
            axis.locator_params(integer=True)
        axes[0].set_ylabel("query")
    return _url(figure)


def error_by_head(snr: Mapping[str, Array]) -> str:
    figure = Figure(figsize=(9, 1.3 + 0.3 * len(snr)), layout="constrained")
    axis, grid = figure.subplots(), np.full((len(snr), max(map(len, snr.values()))), np.nan)
    for row, values in zip(grid, snr.values(), strict=True):
        row[: len(values)] = values
    figure.colorbar(axis.imshow(grid, "viridis", aspect="auto"), label="SNR, dB")
    middle = (np.nanmin(grid) + np.nanmax(grid)) / 2
    for (row, head), value in np.ndenumerate(grid if grid.shape[1] <= 24 else grid[:0]):
        if np.isfinite(value):
            axis.text(
                head, row, f"{value:.0f}", ha="center", va="center", color="k" if value >= middle else "w"
            )
    axis.set_yticks(range(len(snr)), list(map(_plain, snr)))
    axis.set(xlabel="head", xticks=range(0, grid.shape[1], -(-grid.shape[1] // 24)))
    return _url(figure)


def error_by_site(snr: Mapping[str, float], types: Mapping[str, str]) -> str:
    figure = Figure(figsize=(9, 0.9 + 0.24 * len(snr)), layout="constrained")
    axis = figure.subplots()
    colours = [_GREY if "float" in types.get(site, "") else _BLUE for site in snr]
    bars = axis.barh(range(len(snr)), np.minimum(list(snr.values()), _SHOWN_DB), color=colours)
    axis.bar_label(bars, [f"{value:.0f} dB, {types.get(site, '')}" for site, value in snr.items()], padding=3)
    axis.set_yticks(range(len(snr)), list(map(_plain, snr)))
    axis.set(
        xlabel="SNR of the layer's output with only this part converted, dB", ylim=(len(snr) - 0.5, -0.5)
    )
    axis.margins(x=0.18)
    return _url(figure)
