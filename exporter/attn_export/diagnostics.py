"""Where the error comes from: each site's own share, simulated on one sample, for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from attn_export.calibration import real_rows
from attn_export.lowering.dialect import Dialect
from attn_export.lowering.sites import AttentionSite, NormSite, Plan, Site
from attn_export.lowering.swap import observed
from attn_export.original import Original, Tensor
from attn_export.quantize.statistics import Moments
from attn_export.recipe import Recipe
from attn_runtime.arrays import Arrays
from attn_runtime.parity import decibels, energy

MAP_TOKENS = 48  # maps are cropped to this many queries and keys
MAP_HEADS = 16


@dataclass
class Diagnostics:
    site_snr: dict[str, float] = field(default_factory=dict)
    # heads/SITE for each attention site; original/SITE and converted/SITE for the worst
    arrays: Arrays = field(default_factory=dict)


def _snr(expected: Tensor, actual: Tensor) -> float:
    return round(decibels(energy(np.asarray(expected)), energy(np.subtract(actual, expected))), 1)


def diagnose(
    original: Original,
    sites: Sequence[Site],
    seen: Mapping[str, Moments],
    recipe: Recipe,
    plan: Plan,
    sample: Arrays,
) -> Diagnostics:
    found, dialect, mask = Diagnostics(), Dialect(), sample.get(original.signature.mask or "")
    maps: dict[str, Arrays] = {}

    def plain(site: Site, call: Any, *args: Any, **kwargs: Any) -> None:
        outputs = call(*args, **kwargs), site.run(plan, dialect, *args, **kwargs)
        found.site_snr[site.path] = _snr(*(real_rows(output, mask) for output in outputs))

    def attention(site: AttentionSite, *args: Any, **kwargs: Any) -> None:
        call = site.bind(*args, **kwargs)
        assert call is not None
        exact = site.plan(seen, replace(recipe, float_sites=site.names))
        expected = real_rows(site.compute(exact, dialect, call, whole=False)[0], call.real_queries)
        for name in site.names:
            output, _ = site.compute({**exact, name: plan[name]}, dialect, call, whole=False)
            found.site_snr[name] = _snr(expected, real_rows(output, call.real_queries))
        real = slice(None) if call.real_queries is None else np.asarray(call.real_queries)[0] != 0
        before = np.asarray(site.reference(call, call.inputs)[1])[0][:, real]  # [heads, queries, keys]
        after = np.asarray(site.compute(plan, dialect, call, whole=True)[1])[0][:, real]
        found.arrays[f"heads/{site.path}"] = np.array(list(map(_snr, before, after)), np.float32)
        keys = before.shape[2] if call.mask.keys is None else before.shape[1]  # padding is not shown
        crop = np.s_[:MAP_HEADS, :MAP_TOKENS, : min(keys, MAP_TOKENS)]
        maps[site.path] = {"original": before[crop].copy(), "converted": after[crop].copy()}

    watchers = [
        (
            site.layer,
            partial(attention, site)
            if isinstance(site, AttentionSite)
            else partial(plain, site, site.layer.call),
        )
        for site in sites
        if not isinstance(site, NormSite)
    ]
    with observed(watchers):
        original.run(original.forward, sample)
    maps = {
        path: pair for path, pair in maps.items() if pair["original"].size
    }  # the sample may be all padding
    if maps:
        worst = min(maps, key=lambda path: found.arrays[f"heads/{path}"].min())
        found.arrays |= {f"{side}/{worst}": array for side, array in maps[worst].items()}
    return found
