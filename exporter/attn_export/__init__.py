"""Export attention layers and models to TFLite and ONNX, with proof that they still match."""

import importlib
from typing import TYPE_CHECKING, Any

from attn_runtime import __version__
from attn_runtime.errors import AttnError

if TYPE_CHECKING:
    from attn_export.api import export
    from attn_export.bundle.result import ExportResult, ParityError
    from attn_export.commands.deployment import deploy
    from attn_export.commands.header import write_header
    from attn_export.commands.inspection import inspect
    from attn_export.commands.recheck import check_data
    from attn_export.commands.report.page import write_report
    from attn_export.model.self_attention import SelfAttention

__all__ = [
    "AttnError",
    "ExportResult",
    "ParityError",
    "SelfAttention",
    "__version__",
    "check_data",
    "deploy",
    "export",
    "inspect",
    "write_header",
    "write_report",
]

_HOMES = {
    "ExportResult": "bundle.result",
    "ParityError": "bundle.result",
    "SelfAttention": "model.self_attention",
    "check_data": "commands.recheck",
    "deploy": "commands.deployment",
    "export": "api",
    "inspect": "commands.inspection",
    "write_header": "commands.header",
    "write_report": "commands.report.page",
}


def __getattr__(name: str) -> Any:
    # Imported on demand: TensorFlow takes seconds to load, and `--help` must not wait for it.
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"attn_export.{_HOMES[name]}"), name)
