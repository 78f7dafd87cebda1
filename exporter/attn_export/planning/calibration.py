"""Run samples through the original, and gather the statistics of each site's input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from attn_export.data.reading import Data
from attn_export.data.samples import batches_of
from attn_export.data.split import Split, split
from attn_export.data.synthetic import synthetic_samples
from attn_export.model.shadowing import observed
from attn_export.options import Options
from attn_export.progress import Progress
from attn_export.quantize.statistics import Moments
from attn_export.sites.site import Observer
from attn_export.sites.survey import Survey
from attn_runtime.arrays import Arrays

EXAMPLE_TOKENS = 2048


@dataclass(frozen=True)
class Calibration:
    seen: Mapping[str, Moments]
    split: Split


def observe(survey: Survey, samples: Iterable[Arrays], seed: int) -> dict[str, Moments]:
    original, observer = survey.original, Observer(seed)
    for batch in batches_of(samples, original, padded=bool(original.signature.mask)):
        observer.mask = batch.get(original.signature.mask or "")
        with observed((site.layer, partial(site.observe, observer)) for site in survey.sites):
            original.run(original.forward, batch)
    return observer.finish()


def calibrate(survey: Survey, data: Data | None, options: Options, progress: Progress) -> Calibration:
    wanted = options.is_quantized and any(site.is_observed for site in survey.sites)

    def use(samples: Iterable[Arrays]) -> dict[str, Moments]:
        return observe(survey, progress.over(samples, "Calibrating"), options.seed) if data and wanted else {}

    seen, divided = split(data, survey.original, options.seed, use)
    if wanted and not data and survey.original.uniform_inputs:  # the example defines its own inputs
        count = -(-EXAMPLE_TOKENS // survey.original.signature.lengths[-1])
        own = islice(synthetic_samples(survey.original, options.seed + (1 << 50)), count)
        return Calibration(observe(survey, own, options.seed), divided)
    if seen:
        return Calibration(seen, divided)
    too_few = "The data is too little to calibrate on, so it only checked parity. Give more samples."
    notes = (*divided.notes, *[too_few] * bool(data and wanted))
    return Calibration(seen, replace(divided, calibration=0, notes=notes))
