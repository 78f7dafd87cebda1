"""Put verified model files together with what checks them on a device."""

from collections.abc import Sequence
from dataclasses import replace

from attn_export.boards.checker import checker_bytes
from attn_export.bundle.draft import Candidate, Draft
from attn_export.bundle.stored_samples import candidate_samples, inside_bounds, stored_cases
from attn_export.bundle.verification import replay, vectors_of
from attn_export.data.cases import decoder_prefixes
from attn_export.planning.diagnostics import attention_maps, site_errors
from attn_export.quantize.plan import Plan
from attn_runtime import inputs
from attn_runtime.arrays import Arrays, npz_bytes
from attn_runtime.bundle import vectors
from attn_runtime.bundle.manifest import CHECKER_FILE, DIAGNOSTICS_FILE, VECTORS_FILE
from attn_runtime.errors import AttnError
from attn_runtime.verify.measures import MAX_DB
from attn_runtime.verify.parity import Parity

# On samples with a lower SNR on this computer, a device's wrong kernel could go unnoticed.
MIN_STORED_SNR = 12.0


def _margin_db(parity: Parity, min_snr: float) -> float:
    """By how many dB the file exceeds MIN_STORED_SNR on some samples, or its own threshold if lower."""
    if "comparable" in parity.margins or not parity.margins:
        raise AttnError(parity.failures[0])
    kept = [db for rule, db in parity.margins.items() if rule.endswith(("/all", "/equal"))]
    varies = any(one.variation_snr_db is not None for one in parity.outputs.values()) or parity.agreement
    margin = min(kept) + max(min_snr - MIN_STORED_SNR, 0)
    return margin if varies else margin - MAX_DB  # samples that all get one answer prove little


def _stored_vectors(draft: Draft, files: Sequence[Candidate]) -> dict[str, list[Arrays]]:
    """The stored samples, with the original's answers and each file's on this computer."""
    levels = {name: ends for one in files for name, ends in one.variant.levels.items()}
    tried: list[tuple[float, dict[str, list[Arrays]]]] = []
    for samples in candidate_samples(draft):
        try:
            cases = stored_cases(draft, inside_bounds(draft, samples, files[0].variant.bounds), levels)
            found = {
                one.recipe.name: replay("record", draft, one.variant, one.content, cases) for one in files
            }
            margin_db = min(_margin_db(found[one.recipe.name][0], one.recipe.min_snr) for one in files)
        except AttnError as error:
            problem = error
            continue
        tried.append((margin_db, vectors_of(cases) | {name: answers for name, (_, answers) in found.items()}))
        if margin_db >= 0:
            break
    if not tried:
        raise AttnError(
            f"the model cannot run on made-up inputs, which the bundle needs for its check: {problem}. "
            "Add --keep-samples to store a few of your own instead."
        )
    return max(tried, key=lambda pair: pair[0])[1]


def assemble(draft: Draft, files: Sequence[Candidate]) -> dict[str, bytes]:
    """Every file of the bundle, by name."""
    recorded, default = _stored_vectors(draft, files), files[0]
    variants = [replace(one.variant, file=draft.file_name(files, one)) for one in files]
    maps: Arrays = {}
    if isinstance(default.plan, Plan):
        (sample,) = decoder_prefixes(draft.split.held_out[:1], draft.original.signature)
        errors = site_errors(draft.survey, draft.unrounded, default.recipe, default.plan, sample)
        variants[0] = replace(variants[0], site_snr=errors)
        # Attention maps could give a sample away, so they show a stored one.
        maps = attention_maps(draft.survey, default.plan, inputs.take_rows(recorded[vectors.INPUT][0], [0]))
    models = {variant.file: one.content for variant, one in zip(variants, files, strict=True)}
    extras = {
        VECTORS_FILE: vectors.pack(recorded),
        DIAGNOSTICS_FILE: npz_bytes(maps),
        CHECKER_FILE: checker_bytes(),
    }
    return draft.contents(variants, models | extras)
