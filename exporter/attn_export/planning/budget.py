"""The accuracy budget: widen int4's most sensitive sites, and as few others as the threshold demands."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, repeat

from attn_export.data.cases import answers_to, cases_of, decoder_prefixes
from attn_export.planning.diagnostics import with_rounded
from attn_export.planning.planner import BASIS_PASSES, make_plan, with_int8
from attn_export.planning.recipe import CAREFUL_PRICE, Recipe
from attn_export.planning.sensitivity import rounding_costs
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
INT8_SHARE = 0.1  # of an int4 file's weights, which keeps a language model within llama.cpp's Q4_0
PROBED_SAMPLES = 4


def attempts(
    survey: Survey, draft: Plan, recipe: Recipe, tuning: Sequence[Arrays], is_scored: bool, progress: Progress
) -> Iterator[tuple[Recipe, Plan]]:
    """The recipe as asked for, then ever more careful ones. Stop reading at the first that passes.

    If a file `is_scored` too, they go on past the threshold. The labelled data only accepts or rejects one.
    """
    original, samples = survey.original, decoder_prefixes(tuning, survey.original.signature)

    @cache
    def cases(count: int) -> list[Case]:
        return cases_of(samples[:count], original)

    def headroom_of(plan: Plan, count: int) -> float:
        forward = survey.lowered(plan, Dialect())
        pairs = ((case, answers_to(case, original, forward)) for case in cases(count))
        return compare(original.signature, original.task, pairs, recipe.min_snr).headroom_db

    first = make_plan(draft, recipe, progress=progress)
    if recipe.time_price > CAREFUL_PRICE and headroom_of(first, QUICK_SAMPLES) < SPARE_DB:
        recipe = replace(recipe, time_price=CAREFUL_PRICE)  # this model has no accuracy to trade for speed
        first = make_plan(draft, recipe)

    # Planning again for each trial would take hours on a large model, so trials mix the sites of a few plans.
    exact = cache(partial(make_plan, draft, recipe, BASIS_PASSES))
    narrow = [name for name, one in first.projections.items() if one.weights.bits == 4]
    if narrow[1:]:
        probed = progress.over(samples[:PROBED_SAMPLES], "Finding the most sensitive layers")
        costs = rounding_costs(survey, exact(), first, narrow, probed)
        narrow.sort(key=lambda name: -costs[name] / first.projections[name].kernel.size)
        recipe = replace(recipe, int8_sites=_worth_int8(first, {name: costs[name] for name in narrow}))
        first = with_int8(draft, recipe, first, recipe.int8_sites)
        narrow = [name for name in narrow if name not in recipe.int8_sites]
    yield recipe, first
    names = tuple(name for name in first.names if name not in first.floats)
    if len(names) < 2:
        return
    in_int8, steps = with_int8(draft, recipe, first, narrow), len(narrow) + len(names)

    @cache
    def ranked() -> list[str]:
        count = _affordable(survey, samples, trials=len(names))
        alone = {
            name: headroom_of(with_rounded(exact(), in_int8, [name]), count)
            for name in progress.over(names, "Ranking layers by the error that each causes")
        }
        return sorted(names, key=alone.__getitem__)

    def widened(step: int) -> Recipe:
        """Each step widens one site, the noisiest first. Those in int4 all get int8 before any gets float."""
        floats = tuple(ranked()[: step - len(narrow)]) if step > len(narrow) else ()
        int8 = (name for name in (*recipe.int8_sites, *narrow[:step]) if name not in floats)
        return replace(recipe, int8_sites=tuple(int8), float_sites=floats)

    @cache
    def headroom(step: int) -> float:
        wider = widened(step)
        plan = with_rounded(exact(), first, [name for name in names if name not in wider.float_sites])
        return headroom_of(with_rounded(plan, in_int8, wider.int8_sites), len(tuning))

    step = 0
    for margin, is_gain in (
        *zip(MARGINS_DB, repeat(False)),
        *zip(GAINS_DB if is_scored else (), repeat(True)),
    ):
        least = headroom(step) + margin if is_gain else margin
        end = len(narrow) if step < len(narrow) and headroom(len(narrow)) >= least else steps
        before, step = step, bisect_left(range(end), least, lo=step + 1, key=headroom)
        step = min(step, steps - 1) if is_scored else step
        if step in (before, steps):  # a file with every site in float is not what was asked for
            return
        yield widened(step), make_plan(draft, widened(step))


def _worth_int8(plan: Plan, costs: Mapping[str, float]) -> tuple[str, ...]:
    """Of int4 sites in the order of their cost for each weight, the first that fit into int8's share."""
    sizes = {name: plan.projections[name].kernel.size for name in costs}
    room, mean, chosen = INT8_SHARE * sum(sizes.values()), sum(costs.values()) / sum(sizes.values()), []
    for name, size in sizes.items():
        if size <= room and costs[name] > mean * size:
            room -= size
            chosen.append(name)
    return tuple(chosen)


def _affordable(survey: Survey, samples: Sequence[Arrays], trials: int) -> int:
    """How many of the first samples that many trials can run."""
    signature = survey.original.signature
    for_longest = sum(cost.multiply_adds for cost in survey.costs) / signature.batch
    shares = (math.prod(signature.lengths_of(one)) / math.prod(signature.graphs[-1]) for one in samples)
    return max(
        bisect_left(list(accumulate(shares)), RANKING_WORK / (trials * for_longest)), MIN_RANKING_SAMPLES
    )
