"""One entry to both formats. Each one's tools take a second or two to import, so only one is loaded."""

import gc
from importlib import import_module

from attn_export.integer.graph import IntegerPlan
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_runtime.device import system


def convert(format: str, survey: Survey, plan: Plan | IntegerPlan, half_arithmetic: bool = False) -> bytes:
    if isinstance(plan, IntegerPlan):
        return bytes(
            import_module(f"{__package__}.{format}.integer").write(plan.graph, survey.original.signature)
        )
    content = bytes(import_module(f"{__package__}.{format}.writer").convert(survey, plan, half_arithmetic))
    gc.collect()  # the converters' graphs are cycles
    system.release_free_memory()
    return content
