"""Run a Python file that the user named. Nothing else that we open can run code."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attn_export.model.original import keras_message
from attn_export.model.shadowing import float32_by_default
from attn_export.options import CustomObjects
from attn_runtime.errors import AttnError


@contextmanager
def _running(file: Path) -> Iterator[dict[str, Any]]:
    if not file.is_file():
        raise AttnError(f"{file} does not exist. Expected a Python file.")
    folder = str(file.resolve().parent)
    sys.path.insert(0, folder)  # as `python file.py` would, for the file's own imports
    try:
        with float32_by_default():  # a training script may well set a global policy
            yield runpy.run_path(str(file))
    except AttnError:
        raise
    except (Exception, SystemExit) as error:  # users' code may raise anything
        raise AttnError(f"{file} raised {type(error).__name__}: {keras_message(error)}") from error
    finally:
        sys.path.remove(folder)


def call_function(source: str) -> Any:
    """What `file.py:function` returns."""
    file, _, name = source.rpartition(":")
    with _running(Path(file)) as defined:
        if not callable(defined.get(name)):
            raise AttnError(f"{file} defines no function {name}. Add one that returns the layer or model.")
        return defined[name]()


def objects_of(given: CustomObjects) -> dict[str, Any]:
    """Classes and functions by name, as Keras's loader takes them."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    with _running(Path(given)) as defined:
        # A file's imports from Keras would shadow whatever else Keras knows by those names.
        own = (item for item in defined.items() if callable(item[1]))
        return {
            name: one for name, one in own if not str(getattr(one, "__module__", "")).startswith("keras.")
        }
