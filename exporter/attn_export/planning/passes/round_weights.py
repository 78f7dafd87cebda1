"""Give every site its final type. Integers are rounded with error feedback against their input."""

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.matrices import rotate_rows, rotation
from attn_export.quantize.plan import Plan, Projection, Stored
from attn_export.quantize.rounding import group_size, round_kernel, round_storage
from attn_runtime.errors import AttnError

TABLE_BLOCK, SPIKY = 32, 8  # a row is spiky if its peak is that many times its RMS
FREQUENT_PART = 8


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
    needs_int8 = projection.window or (projection.is_table and not group_size(projection.kernel))
    bits = 8 if needs_int8 else recipe.bits(projection.weights.site)
    rounded = round_kernel(projection.weights, second, bits, recipe.limit_pairs and bits == 8)
    if not (projection.is_table and rounded.group):
        return rounded
    # Vocabularies start with their frequent tokens, which cause most of the error. They get four more bits.
    first = slice(projection.kernel.shape[1] // FREQUENT_PART)
    left = projection.kernel[:, first] - rounded.columns(first).dequantized()
    remainder = round_kernel(Stored(rounded.site, np.pad(left, ((0, 0), (0, 1)))), second, 4, False)
    return replace(rounded, remainder=remainder if remainder.group else None)


def _rounded_table(table: Stored) -> Stored:
    """In trained tables the most frequent tokens have spiky rows, which gain 10 dB from a rotation."""
    values = table.values  # [width, rows]
    peaks = np.maximum(values.max(0), -values.min(0))
    is_spiky = np.square(peaks) * len(values) > SPIKY**2 * np.einsum("wr,wr->r", values, values)
    if len(values) % TABLE_BLOCK or not is_spiky.any():
        return round_storage(table, 8)
    # Without mixed signs, an offset that a row's channels share would gather in one.
    mixing = (rotation(TABLE_BLOCK) * np.random.RandomState(0).choice([-1, 1], TABLE_BLOCK)).astype(
        np.float32
    )
    rotated = (mixing @ values.reshape(-1, TABLE_BLOCK, values.shape[1])).reshape(values.shape)
    return replace(round_storage(replace(table, values=rotated), 8), mixing=mixing)


def round_weights(plan: Plan, recipe: Recipe) -> Plan:
    if recipe.precision == "fp16":
        weights = {name: _halved(one.weights) for name, one in plan.projections.items() if not one.is_table}
        # TFLite cannot gather from fp16; int16 takes the same room.
        tables = {name: round_storage(table, 16) for name, table in plan.tables.items()}
    else:
        weights = {name: _rounded(one, recipe) for name, one in plan.to_round.items()}
        tables = {
            name: one if name in plan.floats else _rounded_table(one) for name, one in plan.tables.items()
        }
    projections = {name: replace(plan.projections[name], weights=one) for name, one in weights.items()}
    return replace(plan.updated(projections), tables=tables)
