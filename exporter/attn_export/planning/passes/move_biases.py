"""Drop K's bias, which softmax ignores, and move V's into the output's, since attention weights sum to 1.

Two additions go, and the context has less to spend its range on. V's bias stays if it cancels V's mean,
and K's if a norm or rotary positions come after it.
"""

from dataclasses import replace

from attn_export.planning.passes.centre import CANCELLED
from attn_export.planning.recipe import Recipe
from attn_export.quantize.plan import Heads, Plan
from attn_export.quantize.statistics import Moments


def _power(moments: Moments) -> float:
    return float(moments.covariance.trace() + moments.mean @ moments.mean)


def _moved(plan: Plan, path: str, heads: Heads) -> Plan:
    for letter, name, columns in heads.places():
        projection, output = plan.projections[name], plan.projections[heads.output]
        offset, bias = projection.bias[columns], projection.bias.copy()
        bias[columns] = 0
        if letter == "k" and heads.is_bilinear:
            plan = plan.updated({name: replace(projection, bias=bias)})
        elif letter == "v":
            context, offset = output.moments, heads.by_query_head(offset)
            if context.is_measured:
                context = replace(context, mean=context.mean - offset)
            if _power(context) <= CANCELLED * _power(output.moments):
                output = replace(output, bias=output.bias + offset @ output.kernel, moments=context)
                plan = plan.updated(
                    {name: replace(projection, bias=bias), heads.output: output},
                    {path: replace(heads, zero_context=heads.zero_context - offset)},
                )
    return plan


def move_biases(plan: Plan, recipe: Recipe) -> Plan:
    for path, heads in plan.attention.items():
        plan = _moved(plan, path, heads)
    return plan
