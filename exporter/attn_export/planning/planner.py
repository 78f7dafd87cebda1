"""The passes that turn a draft, which holds the original's own weights, into the plan of a file."""

from collections.abc import Callable, Mapping, Sequence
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
from attn_export.quantize.plan import Plan
from attn_export.quantize.statistics import Moments
from attn_export.sites.survey import Survey
from attn_runtime.bundle.generation import Generation

Pass = Callable[[Plan, Recipe], Plan]

EXACT_PASSES: tuple[Pass, ...] = (  # these leave the float function as it is
    keep_floats,
    centre,  # before the biases move, as it reads the original's
    move_biases,
    balance_heads,  # before conditioning, which weighs the kernels that this changes
    condition,
)
PASSES = (*EXACT_PASSES, round_weights, fold_norms)  # folding comes last, as it ties two layers together


def draft_plan(survey: Survey, seen: Mapping[str, Moments]) -> Plan:
    return reduce(or_, (site.draft(seen) for site in survey.sites), Plan(wiring=survey.wiring))


def make_plan(draft: Plan, recipe: Recipe, passes: Sequence[Pass] = PASSES) -> Plan:
    return reduce(lambda plan, rewrite: rewrite(plan, recipe), passes, draft)


def recipes_for(options: Options, draft: Plan, original: Original) -> list[Recipe]:
    """The recipes to try, best first. A file with nothing to round is called what it is."""
    candidates = candidates_for(options, draft.wiring.is_one_layer, isinstance(original.task, Generation))
    # fp16 arithmetic is safe only if a full input's peak is in range, and a stream cannot check that.
    recipes = [one for one in candidates if not (original.stream and one.half_arithmetic)]
    kept = keep_floats(draft, recipes[0]).floats if recipes[0].is_quantized else {}
    if options.precision in ("float32", "integer-only") or set(draft.names) - set(kept):
        return recipes
    return [float32_recipe(options)]
