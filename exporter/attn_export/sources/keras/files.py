"""Load .keras and legacy .h5 files in safe mode, with the classes that the user gives or vouches for."""

from __future__ import annotations

import json
import re
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import keras

from attn_export.model.original import keras_message
from attn_export.model.self_attention import SelfAttention
from attn_export.options import Options
from attn_export.sources.keras.user_code import objects_of
from attn_export.sources.naming import OWN_CODE
from attn_export.sources.weights.archives import SAVED_BY_KERAS
from attn_export.sources.weights.tensor_files import hdf5_datasets
from attn_runtime.errors import AttnError, first_line

_CLASS = "SelfAttention"
_REQUIRED, _GENERIC = {"num_heads", "d_model"}, {"name", "trainable", "dtype"}
_NOTE = "Its SelfAttention was read as the documented layer, as --standard-attention asks."


class StoredSelfAttention(SelfAttention):
    """The documented class as users write it: it knows nothing of masks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = False

    def call(self, x: Any) -> Any:  # type: ignore[override]
        return super().call(x)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None


StoredSelfAttention.__name__ = _CLASS  # Keras finds a layer's weights by the name of its class


def load(path: Path, options: Options) -> tuple[Any, tuple[str, ...]]:
    """The model, and a note if any layer was read by its description alone."""
    custom = objects_of(options.custom_objects)
    command = f"attn-export {options.format} {shlex.quote(str(path))}"
    with_classes = f"give the Python file that defines it: `{command} --custom-objects FILE.py`"
    try:
        config, tensors = _contents(path)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise AttnError(
            f"{path} is not a whole Keras model ({first_line(error)}). "
            "Save it with model.save('model.keras'); "
            "a file of weights alone must be named *.weights.h5."
        ) from None
    stored = [one for one in _objects(config) if _is_unregistered(one) and _CLASS not in custom]
    if stored and not options.standard_attention:
        raise AttnError(
            f"{path} uses a class SelfAttention, whose code is not in the file. Either {with_classes}; or, "
            "if it is exactly the documented layer, with no mask, residual or other step of its own, run "
            f"`{command} --standard-attention`."
        )
    for entry in stored:
        if difference := _difference_from_documented(path, entry, tensors):
            raise AttnError(
                f"{path} holds a SelfAttention that is not the documented layer: {difference}. "
                f"Instead, {with_classes}."
            )
    try:
        custom |= {_CLASS: StoredSelfAttention} if stored else {}
        model = keras.saving.load_model(path, custom_objects=custom, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises many kinds for a bad file
        unknown = re.search(r"(?:Could not locate (?:class|function)|Unknown layer:) '([^']+)'", str(error))
        if unknown:
            raise AttnError(
                f"{path} uses {unknown[1]!r}, whose code is not in the file. "
                f"Either {with_classes}; or {OWN_CODE}."
            ) from None
        raise AttnError(f"cannot load {path}: {_cause(error)}. Instead, {OWN_CODE}.") from error
    return model, (_NOTE,) if stored else ()


def _contents(path: Path) -> tuple[Any, list[str]]:
    with ExitStack() as stack:
        if path.suffix.lower() == ".keras":
            archive = stack.enter_context(zipfile.ZipFile(path))
            weights = stack.enter_context(archive.open("model.weights.h5"))
            return json.loads(archive.read("config.json")), list(hdf5_datasets(weights, stack))
        config = stack.enter_context(h5py.File(path, "r")).attrs["model_config"]
        return json.loads(config), list(hdf5_datasets(path, stack))


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict) and "class_name" in config:
        yield config
    for inner in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _objects(inner)


def _is_unregistered(entry: dict[str, Any]) -> bool:
    name = entry.get("registered_name") or entry["class_name"]
    return entry["class_name"] == name == _CLASS and keras.saving.get_registered_object(name) is None


def _difference_from_documented(path: Path, entry: dict[str, Any], tensors: list[str]) -> str | None:
    config = entry["config"]
    differences = [f"its config has {key}" for key in config if key not in _REQUIRED | _GENERIC]
    differences += [f"its config lacks {key}" for key in sorted(_REQUIRED - set(config))]
    for node in entry.get("inbound_nodes", []):
        if isinstance(node, dict) and (
            node["args"][1:] or any(v for k, v in node["kwargs"].items() if k != "training")
        ):
            differences.append("it is called with more than one input")
    if path.suffix.lower() == ".keras":  # Keras passes over unexpected weights here, though not in .h5 files
        for prefix in {
            match[0] for name in tensors if (match := re.match(r"(.*/)?self_attention(_\d+)?/", name))
        }:
            names = {name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}
            differences += [
                f"its weights differ at {name}" for name in sorted(names ^ set(SAVED_BY_KERAS.names))
            ]
    return next(iter(differences), None)


def _cause(error: Exception) -> str:
    if "safe_mode" in str(error) or "unsafe" in str(error):
        return "it has a Lambda layer, or other code that is not safe to run from a file"
    return keras_message(error).rpartition("Exception encountered:")[2].strip(" .")[:300]
