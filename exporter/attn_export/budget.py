"""The accuracy budget: when a quantized model misses its threshold, keep the fewest sites in float."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from attn_export.console import Progress
from attn_export.data.samples import in_batches
from attn_export.lowering.dialect import Dialect
from attn_export.lowering.sites import Plan, Site, make_plan, site_names
from attn_export.lowering.swap import lowered
from attn_export.original import Original
from attn_export.quantize.statistics import Moments
from attn_export.recipe import Recipe
from attn_runtime.parity import Case, Parity, compare

MARGINS_DB = (0.5, 2.0, 5.0)  # over the threshold, since tuning samples flatter and kernels differ


def attempts(
    original: Original,
    sites: Sequence[Site],
    seen: Mapping[str, Moments],
    recipe: Recipe,
    plan: Plan,
    tuning_cases: Callable[[], list[Case]],
    progress: Progress,
) -> Iterator[tuple[Recipe, Plan]]:
    """The recipe as asked for, then ever more careful ones. Stop reading at the first that passes."""
    yield recipe, plan
    if not recipe.is_quantized:
        return

    names, cases = site_names(sites), tuning_cases()
    exact = make_plan(sites, seen, replace(recipe, float_sites=names))

    def keeping(kept: Sequence[str]) -> Plan:
        return {**plan, **{name: exact[name] for name in kept}}

    @cache
    def simulate(kept: tuple[str, ...]) -> Parity:
        forward = lowered(original, sites, keeping(kept), Dialect())
        actual = [in_batches(original, forward, case.inputs) for case in cases]
        return compare(original.signature, original.task, cases, actual, recipe.min_snr)

    alone = {
        name: simulate(tuple(other for other in names if other != name)).worst_snr_db
        for name in progress.over(names, "Ranking sites by the error that each causes")
    }
    ranked = tuple(sorted(names, key=alone.__getitem__))
    count = 0
    for margin in MARGINS_DB:

        def is_enough(count: int, wanted: float = recipe.min_snr + margin) -> bool:
            parity = simulate(ranked[:count])
            return parity.passed and parity.worst_snr_db >= wanted

        count = bisect_left(range(len(ranked)), True, lo=count + 1, key=is_enough)
        if count >= len(ranked):  # a file with every site in float is not what was asked for
            return
        yield replace(recipe, float_sites=ranked[:count]), keeping(ranked[:count])
