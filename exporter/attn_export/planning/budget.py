"""The accuracy budget: when a quantized model misses its threshold, give the fewest sites a wider type."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, repeat

from attn_export.data.cases import cases_of, decoder_prefixes
from attn_export.data.samples import in_batches
from attn_export.planning.diagnostics import with_rounded
from attn_export.planning.planner import EXACT_PASSES, make_plan
from attn_export.planning.recipe import CAREFUL_PRICE, Recipe
from attn_export.progress import Progress
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_runtime.arrays import Arrays
from attn_runtime.verify.parity import Case, compare

MARGINS_DB = (0.5, 2.0, 5.0)  # over the threshold: held-out samples and real kernels do a little worse
GAINS_DB = (3.0, 3.0, 6.0, 12.0, math.inf)  # of each further attempt over the one before
SPARE_DB, QUICK_SAMPLES = 6.0, 6  # a plan made for speed must pass by this much, on this many samples
RANKING_WORK, MIN_RANKING_SAMPLES = 2e12, 3  # multiply-adds; about a minute's


def attempts(
    survey: Survey, draft: Plan, recipe: Recipe, tuning: Sequence[Arrays], is_scored: bool, progress: Progress
) -> Iterator[tuple[Recipe, Plan]]:
    """The recipe as asked for, then ever more careful ones. Stop reading at the first that passes.

    If a file `is_scored` too, they go on past the threshold. The labelled data only accepts or rejects one.
    """
    original = survey.original
    progress.say(f"Planning {recipe.name}")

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

    # Planning again for each trial would take hours on a large model, so trials mix the sites of these plans.
    exact = make_plan(draft, recipe, EXACT_PASSES)
    narrow = {name for name, one in first.projections.items() if one.weights.bits == 4}
    in_int8 = make_plan(draft, replace(recipe, int8_sites=tuple(narrow))) if narrow else first
    count = _affordable(survey, decoder_prefixes(tuning, original.signature), trials=len(names))
    alone = {
        name: headroom_of(with_rounded(exact, first, [name]), count)
        for name in progress.over(names, "Ranking layers by the error that each causes")
    }
    ranked = tuple(sorted(names, key=alone.__getitem__))
    steps = len(narrow) + len(ranked)

    def widened(step: int) -> Recipe:
        """Each step widens one site, the noisiest first. Those in int4 all get int8 before any gets float."""
        floats = ranked[: max(step - len(narrow), 0)]
        int8 = [name for name in ranked if name in narrow][:step]
        return replace(
            recipe, int8_sites=tuple(name for name in int8 if name not in floats), float_sites=floats
        )

    @cache
    def headroom(step: int) -> float:
        wider = widened(step)
        plan = with_rounded(exact, first, [name for name in names if name not in wider.float_sites])
        return headroom_of(with_rounded(plan, in_int8, wider.int8_sites), len(tuning))

    step = 0
    for margin, is_gain in (
        *zip(MARGINS_DB, repeat(False)),
        *zip(GAINS_DB if is_scored else (), repeat(True)),
    ):
        least = headroom(step) + margin if is_gain else margin
        before, step = step, bisect_left(range(steps), least, lo=step + 1, key=headroom)
        step = min(step, steps - 1) if is_scored else step
        if step in (before, steps):  # a file with every site in float is not what was asked for
            return
        yield widened(step), make_plan(draft, widened(step))


def _affordable(survey: Survey, samples: Sequence[Arrays], trials: int) -> int:
    """How many of the first samples that many trials can run."""
    signature = survey.original.signature
    for_longest = sum(cost.multiply_adds for cost in survey.costs) / signature.batch
    shares = (math.prod(signature.lengths_of(one)) / math.prod(signature.graphs[-1]) for one in samples)
    return max(
        bisect_left(list(accumulate(shares)), RANKING_WORK / (trials * for_longest)), MIN_RANKING_SAMPLES
    )
