"""One calling convention over the TFLite interpreters and onnxruntime."""

from __future__ import annotations

import importlib
import threading
from typing import Any, Protocol

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters import runtimes


class Interpreter(Protocol):
    def __call__(self, graph: str, inputs: Arrays) -> Arrays:
        """Run one static graph on inputs of exactly its shapes and types. Thread-safe."""


class _TFLite:
    def __init__(self, module: Any, content: bytes, threads: int) -> None:
        interpreter = module.Interpreter(model_content=content, num_threads=threads)
        interpreter.allocate_tensors()
        self._graphs = {
            name: interpreter.get_signature_runner(name) for name in interpreter.get_signature_list()
        }
        self._lock = threading.Lock()  # concurrent calls share buffers and return wrong numbers

    def __call__(self, graph: str, inputs: Arrays) -> Arrays:
        with self._lock:
            outputs: Arrays = self._graphs[graph](**inputs)
        return outputs


class _Onnx:
    def __init__(self, module: Any, content: bytes, threads: int) -> None:
        options = module.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # With it, releases 1.16 and 1.17 get some graphs wrong from the second call on.
        options.enable_mem_pattern = tuple(map(int, module.__version__.split(".")[:2])) >= (1, 19)
        self._session = module.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self._session._model_bytes = None  # kept only for changing providers, and as large as the model
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, graph: str, inputs: Arrays) -> Arrays:
        # An ONNX file with several lengths picks its own graph from the inputs' shape.
        return dict(zip(self._names, self._session.run(self._names, inputs)))


def open_interpreter(runtime: str, content: bytes, threads: int) -> Interpreter:
    if runtime == runtimes.TFLITE_RUNTIME and not np.__version__.startswith("1."):
        raise AttnError(
            f"tflite-runtime needs numpy 1.x and found {np.__version__}. Run `pip install 'numpy<2'`."
        )
    kind = _Onnx if runtime == runtimes.ONNXRUNTIME else _TFLite
    try:
        return kind(importlib.import_module(runtimes.MODULES[runtime]), content, threads)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise AttnError(
            f"{runtime} could not load the model: {first_line(error)}. Run the `doctor` command."
        ) from error
