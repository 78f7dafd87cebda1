"""The attempts at an integer-only file."""

from collections.abc import Iterator

from attn_export.integer.graph import IntegerPlan
from attn_export.integer.planner import Goal, Planner
from attn_export.integer.samples import Samples
from attn_export.integer.tracing import integer_graph
from attn_export.planning.recipe import Recipe
from attn_export.progress import Progress
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey

# A tenth more cycles must save 1.7 dB, and a tenth more memory 1.2 dB.
BALANCED, CAREFUL, WIDEST = Goal(4, 3), Goal(0.2, 0), Goal(0.1, 0, suits_npu=False)
SPARE_DB = 6.0  # a plan that saves time and memory must have this much accuracy to spare


def _goals(recipe: Recipe, is_one_layer: bool) -> list[Goal]:
    usual = CAREFUL if is_one_layer or recipe.activations == 16 else BALANCED
    if recipe.activations:
        return [usual._replace(bits=recipe.activations)]
    return [usual._replace(bits=8) if is_one_layer else usual, CAREFUL, WIDEST]


def attempts(
    survey: Survey, draft: Plan, recipe: Recipe, samples: Samples, progress: Progress
) -> Iterator[tuple[Recipe, IntegerPlan]]:
    """Ever more careful ones. Stop reading at the first that passes."""
    progress.say("Planning integer-only")
    planner = Planner(survey.original, integer_graph(survey, draft), samples, progress)
    for goal in _goals(recipe, survey.original.is_one_layer):
        plan = planner.plan(goal, recipe.min_snr)
        # The gate would pass a poor forecast of raw values, as their mean is most of the signal.
        if goal != BALANCED or plan.snr_db >= recipe.min_snr + SPARE_DB:
            yield recipe, plan
