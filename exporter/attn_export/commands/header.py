"""`header`: an integer-only bundle as one C header for firmware."""

import math
import os
import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np

from attn_export.bundle.destination import require_ours
from attn_export.firmware import micro
from attn_export.firmware.needs import micro_needs
from attn_export.formats.model_file import ModelFile
from attn_export.formats.reader import read_model
from attn_runtime import __version__, inputs
from attn_runtime.arrays import Array, replacing
from attn_runtime.bundle import vectors
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import HEADER_FILE
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import ranges, runtimes
from attn_runtime.model import load
from attn_runtime.verify.measures import align

MAX_MODEL_BYTES = 32 << 20


@dataclass(frozen=True)
class _Tensor:
    side: str
    index: int
    label: str
    test: Array
    grid: tuple[float, int] | None
    bounds: tuple[list[float], list[float]] | None = None
    tolerance: int | None = None


def _tensors(bundle: Bundle, file: ModelFile, runtime: str | None) -> list[_Tensor]:
    """With a stored sample, and the file's answer to it."""
    model, recorded = load(bundle.path, runtime=runtime, threads=1), vectors.read(bundle)
    signature, variant = model.signature, model.variant
    last = recorded[vectors.INPUT][-1]
    stored = inputs.pad(signature, last, signature.graphs[-1])
    given = inputs.take_rows(stored, np.arange(signature.batch) % inputs.row_count(stored))
    integers, answers, found = ranges.quantize(signature, variant, given), model.run(given), []
    for index, spec in enumerate(signature.inputs):
        grid, bounds = variant.quantization.get(spec.name), variant.bounds.get(spec.name, {}).get("values")
        found.append(_Tensor("input", index, _label(spec.name), integers[spec.name], grid, bounds))
    types, on_last = {one.name: one.dtype for one in file.outputs}, model.run(last)
    for index, spec in enumerate(signature.outputs):
        scale, zero = grid = variant.quantization[spec.name]
        answer = (np.rint(answers[spec.name] / scale) + zero).astype(types[spec.name])
        # Other kernels round differently, but sound ones stay as close to these as the original is.
        pair = align(signature, spec, last, recorded[vectors.ORIGINAL][-1], on_last)
        tolerance = math.ceil(2 * float(np.abs(pair.wanted - pair.got).max()) / scale) + 1
        found.append(_Tensor("output", index, _label(spec.name), answer, grid, tolerance=tolerance))
    return found


def _label(name: str) -> str:
    """It goes into a comment, which it must not be able to end."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def write_header(
    bundle: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None, name: str = "model"
) -> Path:
    """Write the header, by default into the bundle. Everything that it declares starts with `name`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise AttnError(f"--name is {name!r}; expected a letter, and then letters, digits or underscores.")
    opened = Bundle.open(bundle)
    variant, target = opened.manifest.variants[0], Path(out) if out else opened.path / HEADER_FILE
    if not variant.suits_micro:
        raise AttnError(
            f"{opened.path} holds {variant.file} in {variant.name}; a header needs a file for TFLite Micro. "
            "Export with `attn-export tflite --integer-only`."
        )
    require_ours(target, HEADER_FILE)
    content = opened.read(variant.file)
    if len(content) > MAX_MODEL_BYTES:
        raise AttnError(
            f"{variant.file} has {len(content) >> 20} MiB; a header takes at most {MAX_MODEL_BYTES >> 20}."
        )
    model = read_model(content, variant.file)
    firmware = micro_needs(model, content)
    if firmware.obstacles:
        raise AttnError(f"TFLite Micro does not suit {variant.file}: {'; '.join(firmware.obstacles)}.")
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["float_literal"] = "{:.6e}f".format
    text = environment.from_string(files(__package__).joinpath("header.h.jinja").read_text()).render(
        name=name,
        NAME=name.upper(),
        version=__version__,
        firmware=firmware,
        methods={kind: micro.resolver_method(kind) for kind in firmware.operators},
        tensors=_tensors(opened, model, runtimes.TFLITE_MICRO if firmware.is_measured else None),
        content=content,
    )
    with replacing(target) as file:
        file.write(text.encode())
    return target
