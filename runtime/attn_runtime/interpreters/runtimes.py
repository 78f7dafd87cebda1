"""The interpreters: their names, and which of them to use here."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError

LITERT, TFLITE_RUNTIME, ONNXRUNTIME = "ai-edge-litert", "tflite-runtime", "onnxruntime"
TFLITE_MICRO = "tflite-micro"  # a microcontroller's kernels, built for a computer: only to check files on
MODULES = {
    LITERT: "ai_edge_litert.interpreter",
    TFLITE_RUNTIME: "tflite_runtime.interpreter",
    ONNXRUNTIME: "onnxruntime",
    TFLITE_MICRO: "tflite_micro",
}
FOR_FORMAT = {"tflite": (LITERT, TFLITE_RUNTIME), "onnx": (ONNXRUNTIME,)}


def package(runtime: str) -> str:
    return MODULES[runtime].partition(".")[0]


def is_installed(runtime: str) -> bool:
    return find_spec(package(runtime)) is not None


def resizes(runtime: str, entry: Signature) -> bool:
    """Whether one graph serves every length. On tflite-runtime a resized one takes five times the memory."""
    return entry.is_free and runtime != TFLITE_RUNTIME


def pip_arguments(runtime: str) -> str:
    # tflite-runtime 2.14 was built against numpy 1, and its metadata does not say so.
    return "tflite-runtime 'numpy<2'" if runtime == TFLITE_RUNTIME else runtime


def choose(allowed: Sequence[str], wanted: str | None) -> str:
    """The first installed interpreter among those that give the right results for a file."""
    if wanted is not None and wanted not in allowed:
        raise AttnError(
            f"this model would be wrong, or would not load, on {wanted}. Use {' or '.join(allowed)}."
        )
    candidates = [wanted] if wanted else [one for one in allowed if one != TFLITE_MICRO]
    for runtime in candidates:
        if is_installed(runtime):
            return runtime
    raise AttnError(
        f"this model needs {' or '.join(candidates)}, which is not installed. Run "
        f"`pip install {pip_arguments(candidates[0])}`; the `doctor` command says what suits this system."
    )


def release_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def require_release(runtime: str, oldest: str | None) -> None:
    if oldest is None:
        return
    found = import_module(package(runtime)).__version__
    if release_numbers(found) < release_numbers(oldest):
        raise AttnError(
            f"this model needs {runtime} {oldest} or later, not {found}. Run `pip install -U {runtime}`."
        )
