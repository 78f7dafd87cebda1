"""How far from the data a finished file still works. The runtime refuses what lies further."""

from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from attn_export.integer.domain import Domain
from attn_export.integer.graph import Grid
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.interpreters.ranges import means_and_swings

ROOMS, DRIFTS, SWINGS = (1.25, 1.5, 2.0, 3.0), (0.25, 0.5, 1.0), (0.5, 0.25, 1 / 8, 1 / 32, 0.0)
LEAST_DRIFT = 1 / 8
SLACK_DB = 3.0  # for shifted and flat inputs, which are less like the data than louder ones


class Reach(NamedTuple):
    room: float  # inputs may be this many times as far from the data's mean,
    drift: float  # shifted as a whole by this share of the data's range,
    swing: float  # or move this little about their own mean, against the data's.


def reach_of(domain: Domain, typical: Arrays, margin_db: Callable[[Arrays], float]) -> Reach:
    def furthest(
        change: Callable[[Arrays, float], Arrays], steps: Iterable[float], slack: float
    ) -> list[float]:
        return list(takewhile(lambda step: margin_db(change(typical, step)) >= -slack, steps))

    return Reach(
        max(furthest(domain.louder, ROOMS, 0), default=1.0),
        max(furthest(domain.shifted, DRIFTS, SLACK_DB), default=LEAST_DRIFT),
        min(furthest(domain.flatter, SWINGS, SLACK_DB), default=1.0),
    )


def _rounded(low: Array, high: Array, step: Array) -> Array:
    """Outwards, so that they give no sample's value away."""
    return np.array([np.floor(low / step) * step, np.ceil(high / step) * step])


def bounds_of(domain: Domain, name: str, reach: Reach, grid: Grid | None, gains: Array) -> dict[str, Any]:
    """`gains` says how much each channel matters. A layer gives no `grid`, as its own clips on purpose."""
    if name in domain.limits:
        return {"values": [[end] for end in domain.limits[name]]}
    low, high = domain.ends(name, reach.room)
    span = grid.span if grid else (low.min(), high.max())
    # A channel that hardly moved in the data may move until it matters as much as the others do.
    effects = (high - low) * np.sqrt(gains)
    least = np.median(effects[effects > 0].tolist() or [0]) / np.sqrt(np.maximum(gains, 1e-30))
    spare = np.maximum(np.minimum(least, np.ptp(span)) - (high - low), 0) / 2
    step = np.exp2(np.floor(np.log2(np.maximum(high - low + 2 * spare, np.ptp(span) / 2**16 + 1e-30) / 32)))
    values = np.clip(_rounded(low - spare, high + spare, step), *span)
    found: dict[str, Any] = {"values": values.tolist(), "is_layer": grid is None}
    samples = domain.samples
    if samples.kept[name].ndim < 3:  # a sample is one token
        return found
    seen = inputs.concatenate([samples.kept, samples.extremes])
    means, swings = means_and_swings(samples.signature, seen, name, values)
    centre, drift = samples.spread(name)[1], reach.drift * np.ptp(domain.ends(name, 1), 0) / 2 + spare
    lows, highs = (centre + reach.room * (end - centre) for end in (np.nanmin(means, 0), np.nanmax(means, 0)))
    flattest = min(reach.swing * np.nanmedian(swings), np.nanmin(swings) / 2)
    swing = [float(f"{one:.2g}") for one in (flattest, 1.25 * reach.room * np.nanmax(swings))]
    return found | {"means": _rounded(lows - drift, highs + drift, step).tolist(), "swing": swing}


def within(bounds: dict[str, Any], sample: Array) -> Array:
    """A made-up sample of one row, moved and scaled to lie well inside the bounds."""
    lows, highs = np.array(bounds["values"])
    if "swing" in bounds and np.isfinite(bounds["swing"]).all():
        moves = sample - inputs.by_channel(sample).mean(0)
        swing = np.sqrt(np.mean(np.square(2 * moves / np.maximum(highs - lows, 1e-30))))
        least, most = bounds["swing"]
        wanted = np.clip(swing, min(2 * least, most / 2), most / 2)
        low, high = np.array(bounds["means"])
        centre = np.clip(inputs.by_channel(sample).mean(0), (3 * low + high) / 4, (low + 3 * high) / 4)
        sample = centre + moves * (wanted / swing if swing else 1)
    return np.clip(sample, lows, highs)
