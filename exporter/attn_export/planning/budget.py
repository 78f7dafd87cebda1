"""The accuracy budget: when a quantized model misses its threshold, give the fewest sites a wider type."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from attn_export.data.cases import cases_of, decoder_prefixes
from attn_export.data.samples import in_batches
from attn_export.planning.diagnostics import one_rounded
from attn_export.planning.integer import plan_layer
from attn_export.planning.planner import EXACT_PASSES, make_plan
from attn_export.planning.recipe import CAREFUL_PRICE, Recipe
from attn_export.progress import Progress
from attn_export.quantize.integer_layer import IntegerLayer
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.verify.parity import Case, compare

MARGINS_DB = (0.5, 2.0, 5.0)  # over the threshold: held-out samples and real kernels do a little worse
SPARE_DB, QUICK_SAMPLES = 6.0, 6  # a plan made for speed must pass by this much, on this many samples


def attempts(
    survey: Survey, draft: Plan, recipe: Recipe, tuning: Sequence[Arrays], progress: Progress
) -> Iterator[tuple[Recipe, Plan | IntegerLayer]]:
    """The recipe as asked for, then ever more careful ones. Stop reading at the first that passes."""
    original = survey.original
    progress.say(f"Planning {recipe.name}")
    if recipe.precision == "integer-only":
        padded = [inputs.pad(original.signature, one, original.signature.graphs[-1]) for one in tuning]
        yield recipe, plan_layer(draft, original.root.causal, recipe, padded)
        return

    @cache
    def cases(count: int) -> list[Case]:
        return cases_of(decoder_prefixes(tuning[:count], original.signature), original)

    def headroom_of(plan: Plan, count: int) -> float:
        forward = survey.lowered(plan, Dialect())
        pairs = ((case, in_batches(original, forward, case.inputs)) for case in cases(count))
        return compare(original.signature, original.task, pairs, recipe.min_snr).headroom_db

    first = make_plan(draft, recipe)
    if recipe.time_price > CAREFUL_PRICE and headroom_of(first, QUICK_SAMPLES) < SPARE_DB:
        recipe = replace(recipe, time_price=CAREFUL_PRICE)  # this model has no accuracy to trade for speed
        first = make_plan(draft, recipe)
    yield recipe, first
    names = tuple(name for name in first.names if name not in first.floats)
    if len(names) < 2:
        return

    # Planning again for each would take hours on a language model.
    exact = make_plan(draft, recipe, EXACT_PASSES)
    alone = {
        name: headroom_of(one_rounded(exact, first, name), len(tuning))
        for name in progress.over(names, "Ranking layers by the error that each causes")
    }
    ranked = tuple(sorted(names, key=alone.__getitem__))
    narrow = tuple(
        one for one in ranked if one in first.projections and first.projections[one].weights.bits == 4
    )
    steps = len(narrow) + len(ranked)

    def widened(count: int) -> Recipe:
        """Each step widens one site, the noisiest first. Those in int4 all get int8 before any gets float."""
        floats = ranked[: max(count - len(narrow), 0)]
        return replace(
            recipe, int8_sites=tuple(one for one in narrow[:count] if one not in floats), float_sites=floats
        )

    @cache
    def headroom(count: int) -> float:
        return headroom_of(make_plan(draft, widened(count)), len(tuning))

    count = 0
    for margin in MARGINS_DB:
        count = bisect_left(range(steps), margin, lo=count + 1, key=headroom)
        if count >= steps:  # a file with every site in float is not what was asked for
            return
        yield widened(count), make_plan(draft, widened(count))
