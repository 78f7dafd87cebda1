"""A file's size, time and memory, beside those of the same model in float32."""

from contextlib import ExitStack, suppress
from statistics import median

from attn_export.bundle.draft import Candidate, Draft
from attn_export.bundle.result import Footprint
from attn_export.bundle.verification import described, loaded
from attn_export.formats.converter import convert
from attn_export.planning.planner import make_plan
from attn_export.planning.recipe import Recipe
from attn_export.progress import Progress
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_runtime.commands.benchmark import time_model
from attn_runtime.errors import AttnError

FLOAT = Recipe("float32", "float32", 0)
MAX_FLOAT_BYTES = 200 << 20  # a larger float file would take more time and memory than the export itself
ROUNDS, SECONDS = 3, 0.06


def float_file(format: str, survey: Survey, unrounded: Plan) -> bytes:
    return convert(format, survey, make_plan(unrounded, FLOAT))


def footprints(draft: Draft, one: Candidate, progress: Progress) -> tuple[Footprint, Footprint | None]:
    """The file's own and, unless it is float32 itself, float's. They are timed in turns, on one thread."""
    progress.say("Timing")
    files, weights = (
        [(one.variant, one.content)],
        4 * draft.original.weight_count,
    )
    is_float = one.recipe.precision == FLOAT.precision
    if not is_float and weights <= MAX_FLOAT_BYTES:
        with suppress(AttnError):  # the export does not need it
            content = float_file(draft.options.format, draft.survey, draft.unrounded)
            files.append((described(draft, FLOAT, content)[0], content))
    with ExitStack() as stack:
        models = [stack.enter_context(loaded(draft, *file, threads=1)) for file in files]
        rounds = [
            [time_model(model, SECONDS)[-1] for model in models] for _ in range(ROUNDS if models[1:] else 1)
        ]
    what = "a step" if draft.original.signature.only_streams else "a call"
    if rounds[0][0].length and draft.original.signature.axes:
        what += f" at length {rounds[0][0].length}"
    own, *others = (
        Footprint(len(content), variant.memory_bytes, median(one.p50_ms for one in times), what)
        for (variant, content), times in zip(files, zip(*rounds, strict=True), strict=True)
    )
    return own, next(iter(others), None if is_float else Footprint(weights))
