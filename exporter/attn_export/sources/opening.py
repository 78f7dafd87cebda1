"""From whatever the user named to an `Original`."""

from __future__ import annotations

import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from attn_export.data.reading import Data
from attn_export.lowering.attention_layers import is_attention
from attn_export.options import Options
from attn_export.original import Original, keras_message
from attn_export.sources import archives, keras_files, keras_models, single_layer
from attn_export.sources.hub.opening import open_checkpoint
from attn_export.sources.naming import kind_of, stem_of
from attn_runtime.errors import AttnError


def open_source(source: Any, options: Options, data: Data | None) -> Original:
    kind = kind_of(source)
    if kind == "standard":
        return single_layer.standard_example(options, data)
    if kind in ("folder", "hub"):
        return open_checkpoint(str(source), options, data)
    if kind == "object":
        return _from_object(source, options, data)
    notes: tuple[str, ...]
    if kind == "archive":
        weights, notes = archives.read_attention(Path(source), options)
        original = single_layer.from_weights(weights, options, data)
    else:
        built, notes = (
            keras_files.load(Path(source)) if kind == "keras" else (_call_function(str(source)), ())
        )
        original = _from_object(built, options, data)
    description = f"{Path(source).name}: {original.description}"
    return replace(original, name=stem_of(source), description=description, notes=(*notes, *original.notes))


def _from_object(built: Any, options: Options, data: Data | None) -> Original:
    if not isinstance(built, keras.layers.Layer):
        raise AttnError(f"the source is a {type(built).__name__}; expected a Keras 3 layer or model.")
    if is_attention(built):
        return single_layer.from_layer(built, options, data)
    return keras_models.from_model(built, options, data)


def _call_function(source: str) -> Any:
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise AttnError(f"{file} does not exist. Expected a Python file that defines {name}().")
    folder = str(Path(file).resolve().parent)
    sys.path.insert(0, folder)  # as `python file.py` would, for the file's own imports
    try:
        defined = runpy.run_path(file)
        if not callable(defined.get(name)):
            raise AttnError(f"{file} defines no function {name}. Add one that returns the layer or model.")
        return defined[name]()
    except AttnError:
        raise
    except Exception as error:  # users' code may raise anything
        raise AttnError(f"{source} raised {type(error).__name__}: {keras_message(error)}") from error
    finally:
        sys.path.remove(folder)
