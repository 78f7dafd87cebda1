"""Where the error comes from, simulated on one sample, for the report."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from attn_export.model.original import Tensor
from attn_export.model.patches import observed
from attn_export.planning.planner import BASIS_PASSES, make_plan
from attn_export.planning.recipe import Recipe
from attn_export.quantize import spill
from attn_export.quantize.plan import Plan
from attn_export.sites.attention import AttentionSite
from attn_export.sites.dialect import Dialect
from attn_export.sites.site import Site, real_rows
from attn_export.sites.survey import Survey
from attn_runtime.arrays import Arrays
from attn_runtime.verify.measures import decibels, energy

MAP_TOKENS = 48  # maps are cropped to this many queries and keys
MAP_HEADS, LOGIT_POSITIONS = 16, 16


def _snr(expected: Tensor, actual: Tensor) -> float:
    return round(decibels(energy(np.asarray(expected)), energy(np.subtract(actual, expected))), 1)


def _unfolded(plan: Plan) -> Plan:
    """A plan whose projections take the original's own inputs."""
    return plan.updated({name: replace(one, is_folded=False) for name, one in plan.projections.items()})


def with_rounded(exact: Plan, plan: Plan, names: Sequence[str]) -> Plan:
    """`exact`, which is `plan` before rounding, with these projections and tables as `plan` has them."""
    projections = {
        one: replace(plan.projections[one], is_folded=False) for one in names if one not in plan.tables
    }
    return exact | Plan(projections, tables={one: plan.tables[one] for one in names if one in plan.tables})


def site_errors(survey: Survey, draft: Plan, recipe: Recipe, plan: Plan, sample: Arrays) -> dict[str, float]:
    """The SNR of each site's layer, with that site alone rounded."""
    original, exact, found = survey.original, make_plan(draft, recipe, BASIS_PASSES), {}
    mask = sample.get(original.signature.mask or "")

    def measure(site: Site, *args: Any, **kwargs: Any) -> None:
        spill.release()
        expected = real_rows(site.output(exact, *args, **kwargs), mask)
        for name in site.names:
            mixed = with_rounded(exact, plan, [name])
            found[name] = _snr(expected, real_rows(site.output(mixed, *args, **kwargs), mask))

    with observed((site.layer, partial(measure, site)) for site in survey.sites if site.names):
        original.run(original.forward, sample, positions=LOGIT_POSITIONS)
    return found


def attention_maps(survey: Survey, plan: Plan, sample: Arrays) -> Arrays:
    """heads/SITE for each attention layer; original/SITE and converted/SITE for the worst."""
    by_head: Arrays = {}
    maps: dict[str, Arrays] = {}
    unfolded = _unfolded(plan)

    def measure(site: AttentionSite, *args: Any, **kwargs: Any) -> None:
        spill.release()
        call = site.call_of(*args, **kwargs)
        real = slice(None) if call.real_queries is None else np.asarray(call.real_queries)[0] != 0
        before = np.asarray(site.reference(call, call.inputs)[1])[0][:, real]  # [heads, queries, keys]
        after = np.asarray(site.compute(unfolded, Dialect(), call, whole=True)[1])[0][:, real]
        by_head[f"heads/{site.path}"] = np.array(list(map(_snr, before, after, strict=True)), np.float32)
        keys = before.shape[2] if call.mask.keys is None else before.shape[1]  # padding is not shown
        crop = np.s_[:MAP_HEADS, :MAP_TOKENS, : min(keys, MAP_TOKENS)]
        if before.size:  # the sample may be all padding
            maps[site.path] = {"original": before[crop].copy(), "converted": after[crop].copy()}

    with observed(
        (one.layer, partial(measure, one)) for one in survey.sites if isinstance(one, AttentionSite)
    ):
        survey.original.run(survey.original.forward, sample, positions=1)
    worst = min(maps, key=lambda path: by_head[f"heads/{path}"].min(), default="")
    return by_head | {f"{side}/{worst}": array for side, array in maps.get(worst, {}).items()}
