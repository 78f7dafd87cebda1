"""The passes that turn a draft, which holds the original's own weights, into the plan of a file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from attn_export.model.original import Original
from attn_export.options import Options
from attn_export.planning.passes.balance_heads import balance_heads
from attn_export.planning.passes.centre import centre
from attn_export.planning.passes.condition import condition
from attn_export.planning.passes.fold_norms import fold_norms
from attn_export.planning.passes.keep_floats import keep_floats
from attn_export.planning.passes.move_biases import move_biases
from attn_export.planning.passes.round_weights import round_weights
from attn_export.planning.recipe import Recipe, candidates_for, float32_recipe
from attn_export.progress import QUIET, Progress
from attn_export.quantize import spill
from attn_export.quantize.plan import Plan
from attn_export.quantize.statistics import Moments
from attn_export.sites.survey import Survey
from attn_runtime.bundle.generation import Generation

Pass = Callable[[Plan, Recipe], Plan]

# After these, one projection can be swapped for its rounded form, whatever the others are.
BASIS_PASSES: tuple[Pass, ...] = (
    keep_floats,
    centre,  # before the biases move, as it reads the original's
    move_biases,
    balance_heads,  # before conditioning, which weighs the kernels that this changes
)
EXACT_PASSES = (*BASIS_PASSES, condition)  # these leave the float function as it is
PASSES = (*EXACT_PASSES, round_weights, fold_norms)  # folding comes last, as it ties two layers together


def _set_aside(part: Plan, draft: Plan) -> Plan:
    """New weights leave memory. New statistics are dropped for the draft's, as nothing reads them."""
    projections = {
        name: replace(one, weights=one.weights.spilled(), moments=draft.projections[name].moments)
        for name, one in part.projections.items()
        if one.kernel is not draft.projections[name].kernel
    }
    tables = {name: one if one.scales is None else one.spilled() for name, one in part.tables.items()}
    spill.release()
    return replace(part.updated(projections), tables=tables)


def draft_plan(survey: Survey, seen: Mapping[str, Moments]) -> Plan:
    return reduce(or_, (site.draft(seen) for site in survey.sites), Plan(wiring=survey.wiring))


def make_plan(
    draft: Plan, recipe: Recipe, passes: Sequence[Pass] = PASSES, progress: Progress = QUIET
) -> Plan:
    """Layer by layer, so that a large model's floats are never all copied."""
    plan = replace(draft, floats={})
    for part in progress.over(draft.parts(), f"Planning {recipe.name}"):
        for rewrite in passes:
            part = part if rewrite is fold_norms else rewrite(part, recipe)
        plan |= _set_aside(part, draft)
    return fold_norms(plan, recipe) if fold_norms in passes else plan


def with_int8(draft: Plan, recipe: Recipe, plan: Plan, names: Sequence[str]) -> Plan:
    """The recipe's plan, with these of its projections rounded again. Nothing else of them changes."""
    wider = replace(recipe, int8_sites=tuple(names))
    for part in (one for one in draft.parts() if not set(names).isdisjoint(one.names)):
        for rewrite in BASIS_PASSES:
            part = rewrite(part, wider)
        chosen = {name: one for name, one in part.projections.items() if name in names}
        part = round_weights(condition(replace(part, projections=chosen), wider), wider)
        for name, one in _set_aside(part, draft).projections.items():
            plan = plan.updated({name: replace(plan.projections[name], weights=one.weights)})
    return plan


def recipes_for(options: Options, draft: Plan, original: Original) -> list[Recipe]:
    """The recipes to try, best first. A file with nothing to round is called what it is."""
    candidates = candidates_for(options, draft.wiring.is_one_layer, isinstance(original.task, Generation))
    # fp16 arithmetic is safe only if a full input's peak is in range, and a stream cannot check that.
    recipes = [one for one in candidates if not (original.stream and one.half_arithmetic)]
    kept = keep_floats(draft, recipes[0]).floats if recipes[0].is_quantized else {}
    if options.precision in ("float32", "integer-only") or set(draft.names) - set(kept):
        return recipes
    return [float32_recipe(options)]
