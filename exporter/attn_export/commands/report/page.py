"""`report`: one self-contained page about a bundle."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import jinja2
import numpy as np

from attn_export.bundle.destination import require_ours
from attn_export.bundle.provenance import recorded_score
from attn_export.commands.recheck import rebuilt
from attn_export.commands.report import figures, speed
from attn_export.data.dataset import Data, open_data, require_table
from attn_export.options import CustomObjects
from attn_export.progress import Progress
from attn_export.validation.score import Score, score_text
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays, reading, replacing
from attn_runtime.bundle import vectors
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import DIAGNOSTICS_FILE, REPORT_FILE, Manifest
from attn_runtime.commands import display
from attn_runtime.model import Model
from attn_runtime.verify.device_check import check_model
from attn_runtime.verify.measures import decibels, energy
from attn_runtime.verify.parity import Parity

CLOSE_DB = 3.0  # a pass by less than this may be a failure on other data


def write_report(
    bundle: str | os.PathLike[str],
    *,
    benches: Sequence[str | os.PathLike[str]] = (),
    validation: Any = None,
    column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    source: Any = None,
    custom_objects: CustomObjects = None,
) -> Path:
    """Write report.html into the bundle. `benches` are files of `bench --json` output from devices.

    The score is on `validation`, or else that of the export, if it was made on this computer.
    """
    opened = Bundle.open(bundle)
    require_ours(opened.path / REPORT_FILE, REPORT_FILE)
    manifest, variant = opened.manifest, opened.manifest.variants[0]
    elsewhere = [speed.timed_elsewhere(opened, file) for file in benches]
    elsewhere += [row for row in speed.timed_by_deploy(opened) if row not in elsewhere]
    model = Model(opened, variant, None, 1)
    check, held_out = check_model(model), Parity.from_dict(variant.parity)
    score = recorded_score(opened)
    if validation is not None:
        data = open_data(validation, column, "the validation data")
        require_table(column, data)
        score = _score(model, data, label_column, source, custom_objects)
    here, no_float = speed.timed_here(model, source, custom_objects)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["db"] = display.db
    page = environment.get_template("report.html.jinja").render(
        manifest=manifest,
        variant=variant,
        passed=check.passed and held_out.passed,
        check=check,
        held_out=held_out,
        score=score,
        score_text=score and score_text(score),
        attention=_attention(model),
        by_site=variant.site_snr and figures.error_by_site(variant.site_snr, variant.sites),
        timed=[*here, *elsewhere],
        no_float=no_float,
        is_short=not check.passed or held_out.worst_snr_db < variant.min_snr + CLOSE_DB,
        advice=_advice(manifest, held_out),
    )
    with replacing(opened.path / REPORT_FILE) as file:
        file.write(page.encode())
    return opened.path / REPORT_FILE


def _score(model: Model, data: Data, column: str | None, source: Any, custom_objects: CustomObjects) -> Score:
    with rebuilt(model.bundle, source, custom_objects, data) as survey, TemporaryFile() as spool:
        from attn_export.validation.spool import Validation

        return Validation(spool, survey.original, data, column, Progress()).score(model)


def _attention(model: Model) -> dict[str, Any] | None:
    with reading(DIAGNOSTICS_FILE), np.load(io.BytesIO(model.bundle.read(DIAGNOSTICS_FILE))) as archive:
        stored: dict[str, Arrays] = {}
        for key, array in archive.items():
            kind, _, site = key.partition("/")
            stored.setdefault(kind, {})[site] = array
    if "original" not in stored:
        return None
    ((site, original),) = stored["original"].items()
    measured = _measured_maps(model, original.shape)
    converted, by_head = stored["converted"][site] if measured is None else measured, stored["heads"]
    snr = np.array([decibels(energy(a), energy(b - a)) for a, b in zip(original, converted, strict=True)])
    if measured is not None and len(snr) == len(by_head[site]):
        by_head = {site: snr}
    order = np.argsort(snr)
    heads = {"worst": int(order[0]), "median": int(order[len(order) // 2])} if len(order) > 1 else {"only": 0}
    return {
        "site": site,
        "is_measured": measured is not None,
        "maps": figures.attention_maps(original, converted, heads),
        "by_head": figures.error_by_head(by_head),
    }


def _measured_maps(model: Model, shape: tuple[int, ...]) -> Array | None:
    """The file's own attention weights on the first sample, if it returns them."""
    names = [spec.name for spec in model.signature.outputs]
    if names != ["output", "attention_weights"] or len(model.variant.sites) > 2:
        return None
    sample = inputs.take_rows(vectors.read(model.bundle)[vectors.INPUT][0], [0])
    weights = model.run(sample)["attention_weights"][0]
    real = weights[:, sample["mask"][0] != 0] if "mask" in sample else weights
    return real[tuple(map(slice, shape))]


def _advice(manifest: Manifest, held_out: Parity) -> list[str]:
    variant, calibrated = manifest.variants[0], manifest.samples.calibration
    precision, advice = variant.recipe["precision"], []
    if precision in ("float32", "fp16"):
        return [
            "Rounding is not the cause at this precision. Run `attn-runtime doctor` to test the interpreter."
        ]
    if not calibrated:
        advice.append("Give typical inputs with --calibration. Real data helps more than anything else.")
    elif calibrated < 32:
        advice.append(
            f"Calibrate on more data: {calibrated} samples were used, and a few hundred are better."
        )
    if precision == "int8":
        worst = ", ".join(sorted(variant.site_snr, key=variant.site_snr.__getitem__)[:3])
        advice.append(
            f"Ask for more, as with --min-snr {held_out.worst_snr_db + CLOSE_DB:.0f}: "
            "the layers that cause most "
            f"error then stay in float. The noisiest here are {worst}."
        )
    if precision == "int8" and variant.recipe["limit_pairs"]:
        advice.append("For a Pi 5, add --target pi5, which gives ONNX weights their full range.")
    return [*advice, "Use --fp16." if precision == "int8" else "Use --int8."]
