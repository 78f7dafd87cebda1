"""Read a model file from any tool, without running it."""

import struct
from importlib import import_module

from attn_export.formats.model_file import CAUTION, ModelFile, Trap
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters.runtimes import FOR_FORMAT


def read_model(content: bytes, label: str) -> ModelFile:
    reader = import_module(f"{__package__}.{'tflite' if content[4:8] == b'TFL3' else 'onnx'}.reader")
    try:
        model: ModelFile = reader.read(content)
    except (ValueError, TypeError, LookupError, AttributeError, struct.error) as error:
        raise AttnError(
            f"{label} is not a whole TFLite or ONNX model ({first_line(error)}). Copy or convert it again."
        ) from None
    return model


def traps_in(model: ModelFile) -> list[Trap]:
    found = import_module(f"{__package__}.{model.format}.traps").find(model)
    return sorted(dict.fromkeys(found), key=lambda trap: trap.effect == CAUTION)


def runtimes_for(model: ModelFile) -> tuple[str, ...]:
    """The interpreters with no known reason to fail on this file."""
    broken = {runtime for trap in traps_in(model) if trap.effect != CAUTION for runtime in trap.runtimes}
    return tuple(runtime for runtime in FOR_FORMAT[model.format] if runtime not in broken)
