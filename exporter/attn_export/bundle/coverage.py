"""How much of a file is really quantized, and what is left."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from attn_export.formats.model_file import ModelFile
from attn_export.integer.graph import IntegerPlan
from attn_export.quantize.plan import Plan

if TYPE_CHECKING:
    from attn_export.sites.survey import Survey

LEFTOVERS, NAMES = 4, 3
MIN_SHARE = 0.005


@dataclass(frozen=True)
class Leftover:
    layers: tuple[str, ...]  # the costliest first
    bytes: float  # shares, as in `Coverage`
    multiply_adds: float
    reason: str


@dataclass(frozen=True)
class Coverage:
    bytes: float  # the share of the file that is integer weights, read back from it
    multiply_adds: float  # the share, in the longest graph, that is done in integers
    leftovers: tuple[Leftover, ...]  # the largest first


def coverage_of(survey: Survey, plan: Plan | IntegerPlan, model: ModelFile) -> Coverage:
    types, sizes = model.site_types(), model.site_bytes()
    integers = {name for name, kind in types.items() if kind.startswith("int")}
    byte_share = sum(sizes[name] for name in integers) / model.bytes
    if isinstance(plan, IntegerPlan):
        return Coverage(byte_share, 1.0, ())
    work = sum(cost.multiply_adds for cost in survey.usual_costs) or 1
    by_reason: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for cost in survey.usual_costs:
        if reason := cost.reason or plan.floats.get(cost.name):
            size = cost.bytes if cost.reason else sizes.get(cost.name, 0)
            by_reason[reason].append((min(size / model.bytes, 1), cost.multiply_adds / work, cost.name))
    leftovers = [
        Leftover(
            tuple(name for *_, name in sorted(parts, key=lambda part: -max(part[:2]))),
            min(sum(part[0] for part in parts), 1),
            sum(part[1] for part in parts),
            reason,
        )
        for reason, parts in by_reason.items()
    ]
    has_products = any(cost.multiply_adds for cost in survey.costs)
    work_share = max(1 - sum(one.multiply_adds for one in leftovers), 0) if has_products else 0
    large = [one for one in leftovers if max(one.bytes, one.multiply_adds) >= MIN_SHARE]
    large.sort(key=lambda one: -max(one.bytes, one.multiply_adds))
    return Coverage(byte_share, work_share, tuple(large[:LEFTOVERS]))


def _percents(shares: Sequence[float]) -> list[int]:
    """Of these shares, and last of what they leave. The largest remainders round up, so the sum is 100."""
    exact = np.array([*shares, max(1 - sum(shares), 0)])
    exact *= 100 / exact.sum()
    percents = exact.astype(int)
    percents[np.argsort(percents - exact, kind="stable")[: 100 - percents.sum()]] += 1
    return list(map(int, percents))


def coverage_lines(coverage: Coverage, kind: str) -> list[str]:
    labels = [(kind, "")]
    for one in coverage.leftovers:
        more = f" and {len(one.layers) - NAMES} more" if len(one.layers) > NAMES else ""
        labels.append(("float", f", in {', '.join(one.layers[:NAMES])}{more}: {one.reason}"))
    labels.append(("the rest", ": scales, biases, small weights and the graph itself"))
    parts: list[Coverage | Leftover] = [coverage, *coverage.leftovers]
    sizes, works = _percents([one.bytes for one in parts]), _percents([one.multiply_adds for one in parts])
    if not any(one.multiply_adds for one in parts):  # a model without products
        works[-1] = 0
    lines = [
        f"{label}: {size}% of the bytes, {work}% of the multiply-adds{place}"
        for (label, place), size, work in zip(labels, sizes, works, strict=True)
    ]
    return lines if sizes[-1] or works[-1] else lines[:-1]
