"""Child process of `doctor`: `RUNTIME` runs a tiny model and fails if its answer is wrong."""

import io
import sys
from importlib.resources import files

import numpy as np

from attn_runtime.console import errors_as_exit_status
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.backends import open_interpreter
from attn_runtime.verify.measures import decibels, energy

with errors_as_exit_status():
    runtime = sys.argv[1]
    folder = files("attn_runtime.commands.probe")
    model = folder / ("model.onnx" if runtime == runtimes.ONNXRUNTIME else "model.tflite")
    sample = np.load(io.BytesIO((folder / "sample.npz").read_bytes()))
    output = open_interpreter(runtime, model.read_bytes(), 1)("serving_default", {"x": sample["x"]})["output"]
    snr = decibels(energy(sample["output"]), energy(output - sample["output"]))
    if not np.isfinite(output).all() or snr < 25:
        raise AttnError(f"it runs, but its answers are wrong ({snr:.0f} dB)")
