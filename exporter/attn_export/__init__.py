"""Export attention layers and models to TFLite and ONNX, with proof that they still match."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from attn_runtime import __version__
from attn_runtime.errors import AttnError

if TYPE_CHECKING:
    from attn_export.api import export
    from attn_export.inspection.summary import inspect
    from attn_export.layer import SelfAttention
    from attn_export.recheck import check_data
    from attn_export.report.page import write_report
    from attn_export.result import ExportResult, ParityError

__all__ = [
    "AttnError",
    "ExportResult",
    "ParityError",
    "SelfAttention",
    "__version__",
    "check_data",
    "export",
    "inspect",
    "write_report",
]

_HOMES = {
    "ExportResult": "result",
    "ParityError": "result",
    "SelfAttention": "layer",
    "check_data": "recheck",
    "export": "api",
    "inspect": "inspection.summary",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    # Imported on demand: TensorFlow takes seconds to load, and `--help` must not wait for it.
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"attn_export.{_HOMES[name]}"), name)
