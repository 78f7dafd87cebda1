"""Run samples through the original, and gather the statistics of each site's input."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from itertools import islice

import numpy as np

from attn_export.data.dataset import Data
from attn_export.data.samples import batches_of
from attn_export.data.split import Split, split
from attn_export.data.synthetic import synthetic_samples
from attn_export.integer.samples import MIN_SAMPLES, Samples, resized
from attn_export.model.original import Original, Tensor
from attn_export.model.patches import observed, replaced
from attn_export.options import Options
from attn_export.progress import Progress
from attn_export.quantize.statistics import Moments
from attn_export.sites.embedding import ReversibleSite
from attn_export.sites.site import Observer
from attn_export.sites.survey import Survey
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.generation import Generation
from attn_runtime.bundle.task import Text
from attn_runtime.bundle.transcription import Transcription
from attn_runtime.errors import AttnError

OWN_TOKENS, PROSE_TOKENS, PASSAGE_TOKENS, OWN_CLIPS = 2048, 1536, 128, 6


@dataclass(frozen=True)
class Calibration:
    seen: Mapping[str, Moments]
    split: Split
    samples: Samples | None = None  # for an integer-only file


def _first_logits(call: Callable[..., Tensor], inputs: Tensor, reverse: bool = False) -> Tensor:
    """A decoder's head is shown every position, but nothing reads its results."""
    return call(inputs[:, :1] if reverse else inputs, reverse=reverse)


def observe(survey: Survey, samples: Iterable[Arrays], seed: int) -> dict[str, Moments]:
    original, observer = survey.original, Observer(np.random.default_rng(seed))
    tables = (site.layer for site in survey.sites if isinstance(site, ReversibleSite))
    heads = [(one, partial(_first_logits, one.call)) for one in tables if original.signature.only_streams]
    for batch in batches_of(samples, original, padded=bool(original.signature.mask)):
        masked = replace(observer, mask=batch.get(original.signature.mask or ""))
        watchers = ((site.layer, partial(site.observe, masked)) for site in survey.sites)
        with replaced(heads), observed(watchers):
            original.run(original.forward, batch)
    return observer.finish()


def _own_samples(original: Original, seed: int) -> list[Arrays]:
    """For the sources that need no data to be calibrated."""
    signature = original.signature
    if original.uniform_inputs:  # the example defines its own inputs
        return list(islice(synthetic_samples(original, seed), -(-OWN_TOKENS // signature.lengths[-1])))
    if isinstance(original.task, Transcription):  # a made-up voice shows the loud channels too
        return list(islice(synthetic_samples(original, seed), OWN_CLIPS))
    settings, is_decoder = original.task.preprocessor, isinstance(original.task, Generation)
    if not (is_decoder or (isinstance(settings, Text) and settings.scheme != "keras")):
        return []
    # Any tokens show a checkpoint's loud channels. Low ids are the frequent ones, so more are drawn.
    spec, length = signature.inputs[0], min(PASSAGE_TOKENS, signature.lengths[-1])
    ids = (spec.limit or 1) ** np.random.default_rng(seed).uniform(0.25, 1, (OWN_TOKENS // length, 1, length))
    if original.read_text and not is_decoder:  # [CLS] and [SEP] are the loudest of all
        ids[..., [0, -1]] = next(original.read_text(["a"], []))[spec.name][0, [0, -1]]
    if original.read_text and is_decoder:  # prose takes the place of most, as it shows which errors matter
        prose = files("attn_export.data").joinpath("passages.txt").read_text("utf-8").splitlines()
        tokens = np.concatenate([one[spec.name][0] for one in original.read_text(prose, [])])[:PROSE_TOKENS]
        ids.flat[: len(tokens)] = tokens
    return [inputs.validate(signature, {spec.name: row.astype(spec.dtype)})[0] for row in ids]


def _kept_samples(original: Original, data: Data | None, seed: int, progress: Progress) -> Calibration:
    """An integer-only file is planned on the samples themselves."""
    kept = Samples(original.signature, np.random.default_rng(seed))
    _, divided = split(
        data, original, seed, lambda samples: kept.add(progress.over(samples, "Reading the data"))
    )
    if divided.calibration < MIN_SAMPLES:
        raise AttnError(
            f"the data leaves {divided.calibration} samples to calibrate on; --integer-only needs at least "
            f"{MIN_SAMPLES}, as it fixes every range from them. Give a few hundred."
        )
    signature = original.signature
    padded = (inputs.pad(signature, one, signature.graphs[-1]) for one in divided.held_out)
    copies = (
        copy for pair in zip(padded, (0.25, 0.5, 0.75), strict=False) for copy in resized(signature, *pair)
    )
    return Calibration({}, replace(divided, held_out=(*divided.held_out, *copies)), kept)


def calibrate(survey: Survey, data: Data | None, options: Options, progress: Progress) -> Calibration:
    if options.is_integer_only:
        return _kept_samples(survey.original, data, options.seed, progress)
    wanted = options.is_quantized and any(site.is_observed for site in survey.sites)

    def use(samples: Iterable[Arrays]) -> dict[str, Moments]:
        return observe(survey, progress.over(samples, "Calibrating"), options.seed) if data and wanted else {}

    seen, divided = split(data, survey.original, options.seed, use)
    if wanted and not data and (own := _own_samples(survey.original, options.seed + (1 << 50))):
        return Calibration(observe(survey, progress.over(own, "Calibrating"), options.seed), divided)
    if seen:
        return Calibration(seen, divided)
    too_few = "The data is too little to calibrate on, so it only checked parity. Give at least 40 samples."
    notes = (*divided.notes, too_few) if data and wanted else divided.notes
    return Calibration(seen, replace(divided, calibration=0, notes=notes))
