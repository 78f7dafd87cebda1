"""Let a norm apply the gain of the projection after it, where nothing else reads that norm."""

from dataclasses import replace

from attn_export.planning.recipe import Recipe
from attn_export.quantize.plan import Plan


def fold_norms(plan: Plan, recipe: Recipe) -> Plan:
    norms, projections = dict(plan.norms), {}
    for name, projection in plan.to_round.items():
        path = plan.wiring.feeder.get(name, "")
        if name in plan.wiring.only_reader and projection.gain is not None:
            norm, centre = norms[path], 0 if projection.centre is None else projection.centre
            norms[path] = replace(
                norm, gamma=norm.gamma * projection.gain, beta=(norm.beta - centre) * projection.gain
            )
            projections[name] = replace(projection, is_folded=True)
    if plan.to_round:
        norms = {path: replace(norm, is_rough=path not in plan.wiring.raw) for path, norm in norms.items()}
    return replace(plan.updated(projections), norms=norms)
