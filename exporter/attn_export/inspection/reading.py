"""Read a model file from any tool, without running it."""

from __future__ import annotations

import struct
from importlib import import_module

from attn_export.inspection.model_file import ModelFile
from attn_runtime.errors import AttnError, first_line


def read_model(content: bytes, label: str) -> ModelFile:
    reader = import_module(f"attn_export.inspection.{'tflite' if content[4:8] == b'TFL3' else 'onnx'}_file")
    try:
        model: ModelFile = reader.read(content)
    except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
        raise AttnError(
            f"{label} is not a whole TFLite or ONNX model ({first_line(error)}). Copy or convert it again."
        ) from None
    return model
