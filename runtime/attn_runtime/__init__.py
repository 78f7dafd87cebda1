"""Load and run attn-export bundles with numpy and one interpreter."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

# onnxruntime's Linux wheels read this once, when they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Later imports must find this same copy after a chdir, or after `deploy` has moved its link.
__path__[:] = map(os.path.realpath, __path__)

__version__ = "0.3.0"

if TYPE_CHECKING:
    from attn_runtime.commands.benchmark import bench
    from attn_runtime.commands.tuner import tune
    from attn_runtime.errors import AttnError, ContextOverflowError
    from attn_runtime.model import Model, load
    from attn_runtime.verify.device_check import check

__all__ = ["AttnError", "ContextOverflowError", "Model", "bench", "check", "load", "tune"]

_HOMES = {
    "AttnError": "errors",
    "ContextOverflowError": "errors",
    "Model": "model",
    "bench": "commands.benchmark",
    "check": "verify.device_check",
    "load": "model",
    "tune": "commands.tuner",
}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `doctor` runs where numpy is missing or broken.
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"attn_runtime.{_HOMES[name]}"), name)
