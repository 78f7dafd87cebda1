"""Choose what is not rounded. Every later pass leaves those sites alone."""

from dataclasses import replace

from attn_export.planning.recipe import Recipe
from attn_export.quantize.plan import Plan

RAW = "it reads the model's input, whose units only --calibration can show"
BUDGET = "kept in float by the accuracy budget"


def keep_floats(plan: Plan, recipe: Recipe) -> Plan:
    # One feature near 1000 beside others near 1 would take all of int8's range.
    unknown = (
        name
        for name, one in plan.projections.items()
        if name in plan.wiring.raw and not one.moments.is_measured
    )
    asked = {} if recipe.is_quantized else dict.fromkeys(plan.names, f"the precision is {recipe.precision}")
    budgeted = (name for name in recipe.float_sites if name in plan.names)
    return replace(plan, floats=asked | dict.fromkeys(budgeted, BUDGET) | dict.fromkeys(unknown, RAW))
