"""Give every site its final type. Integers are rounded with error feedback against their input."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.matrices import rotate_rows
from attn_export.quantize.plan import Plan, Projection, Stored
from attn_export.quantize.rounding import round_kernel, round_storage
from attn_runtime.errors import AttnError


def _halved(stored: Stored) -> Stored:
    if np.abs(stored.values).max() > np.finfo(np.float16).max:
        raise AttnError(f"{stored.site} has weights beyond 65504, the range of fp16. Use float32 or --int8.")
    return replace(stored, values=stored.values.astype(np.float16))


def _rounded(projection: Projection, recipe: Recipe) -> Stored:
    second, block = projection.moments.second, projection.rotation
    if projection.gain is not None:
        second *= np.outer(projection.gain, projection.gain)
    if block > 1:
        second = rotate_rows(rotate_rows(np.pad(second, (0, -len(second) % block)), block).T, block)
    bits = 8 if projection.window or projection.is_table else recipe.bits(projection.weights.site)
    return round_kernel(projection.weights, second, bits, recipe.limit_pairs and bits == 8)


def round_weights(plan: Plan, recipe: Recipe) -> Plan:
    if recipe.precision == "fp16":
        weights = {name: _halved(one.weights) for name, one in plan.projections.items() if not one.is_table}
        # TFLite cannot gather from fp16; int16 takes the same room.
        tables = {name: round_storage(table, 16) for name, table in plan.tables.items()}
    else:
        weights = {name: _rounded(one, recipe) for name, one in plan.to_round.items()}
        tables = {
            name: one if name in plan.floats else round_storage(one, 8) for name, one in plan.tables.items()
        }
    projections = {name: replace(plan.projections[name], weights=one) for name, one in weights.items()}
    return replace(plan.updated(projections), tables=tables)
