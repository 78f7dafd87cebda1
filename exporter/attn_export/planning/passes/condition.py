"""Choose, for each projection, how its input is prepared and scaled: by simulated error against cost.

Without data there is nothing to simulate, so every input is smoothed and rotated.
"""

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.conditioning import noise, rotated, smoothed
from attn_export.quantize.plan import Plan, Projection
from attn_export.quantize.statistics import SAMPLE_TOKENS, Moments

WIDE_INPUT = 2048  # such inputs follow an activation and are spiky, so they get twice the rotation
# Measured times for one input value, in int8 multiply-adds.
QUANTIZING, GAIN, ROTATION_OF_16, TOKEN_SCALES = 35, 35, 130, 260
# Against the form that needs no data, before error feedback wins over 1 dB back. Behind a norm,
# an input's level and offset cannot differ much from the data's.
MAX_LOSS_DB, MAX_LOSS_BEHIND_NORM_DB = 2.0, 3.5


def _fullest(projection: Projection, recipe: Recipe) -> Projection:
    if projection.is_balanced:
        return projection
    # With no statistics to smooth by, rotation alone deals with loud channels, so it is wider.
    wider = (1 if projection.moments.is_measured else 2) * (2 if len(projection.kernel) >= WIDE_INPUT else 1)
    return rotated(smoothed(projection, True), recipe.rotation * wider)


def _conditioned(plan: Plan, name: str, recipe: Recipe) -> Projection:
    plain, wiring = plan.projections[name], plan.wiring
    can_share = name in wiring.may_share_scale and recipe.precision == "int8"
    if plain.window:  # TFLite's convolution has a scale for each row, and onnxruntime's for the whole tensor
        return replace(plain, one_scale=can_share and (wiring.rows == 1 or not recipe.symmetric))
    can_share = can_share and recipe.symmetric and wiring.rows == 1
    costs_nothing = can_share and name in wiring.one_token
    forms = [_fullest(plain, recipe)]
    sample = plain.moments.sample  # a few tokens would flatter a form that was fitted to them
    # The simulation does not see what a form does to a table's own rows.
    if sample is None or len(sample.weights) < SAMPLE_TOKENS or not recipe.time_price or plain.is_table:
        return replace(forms[0], one_scale=costs_nothing)
    forms += [] if plain.is_balanced else [smoothed(plain, False), plain]

    forms += [replace(form, one_scale=True) for form in forms if can_share and not costs_nothing]
    noises = [noise(plain, form, recipe.symmetric and not costs_nothing) for form in forms]
    # A typical token's output: a few huge ones would make any error look small.
    signal = float(np.median(np.square(sample.deviations @ plain.kernel).sum(1))) or 1.0

    def score(index: int) -> float:
        form = forms[index]
        cost = GAIN * (form.gain is not None and name not in wiring.only_reader)
        cost += ROTATION_OF_16 * (form.rotation // 16) + TOKEN_SCALES * (can_share and not form.one_scale)
        return noises[index] / signal + recipe.time_price * cost / (plain.kernel.shape[1] + QUANTIZING)

    # However much time it would save, no form may be much worse than the one that needs no data.
    loss = MAX_LOSS_BEHIND_NORM_DB if wiring.feeder.get(name) in plan.norms else MAX_LOSS_DB
    blind = replace(plain, moments=Moments.unknown(len(plain.kernel)))
    most = noise(plain, _fullest(blind, recipe), recipe.symmetric and not costs_nothing) * 10 ** (loss / 10)
    close = (index for index, one in enumerate(noises) if one <= max(most, min(noises)))
    best = forms[min(close, key=score)]
    return replace(best, one_scale=True) if costs_nothing else best


def condition(plan: Plan, recipe: Recipe) -> Plan:
    return plan.updated({name: _conditioned(plan, name, recipe) for name in plan.to_round})
