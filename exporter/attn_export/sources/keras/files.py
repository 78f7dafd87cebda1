"""Load .keras and legacy .h5 files in safe mode, with the classes that the user gives or vouches for."""

from __future__ import annotations

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import h5py
import keras

from attn_export.model.original import keras_message
from attn_export.model.self_attention import SelfAttention
from attn_export.options import Options
from attn_export.sources.keras.saved.classes import import_keras_hub_if_used, look_alike, operation_of
from attn_export.sources.keras.saved.contents import Contents, entries_of, opened
from attn_export.sources.keras.saved.rebuilding import UnknownClass, rebuild
from attn_export.sources.keras.user_code import objects_of
from attn_export.sources.naming import OWN_CODE
from attn_export.sources.weights.archives import SAVED_BY_KERAS
from attn_runtime.errors import AttnError

_CLASS = "SelfAttention"
_REQUIRED, _GENERIC = {"num_heads", "d_model"}, {"name", "trainable", "dtype"}
_UNKNOWN = r"(?:Could not locate (?:class|function)|Unknown layer:|function identifier:) '?([^'\s]+)"
_VOUCHED = "Its SelfAttention was read as the documented layer, as --standard-attention asks."
_REBUILT = "The file is from Keras 2. The original here is that model, rebuilt from Keras 3's layers."
_BY_NAME = (
    "An .h5 file holds only names of classes. Give --custom-objects if you subclassed a layer under its name."
)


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
    """The model, and notes on what had to be assumed in reading it."""
    custom = objects_of(options.custom_objects)
    command = f"attn-export {options.format} {shlex.quote(str(path))}"
    with_classes = f"give the Python file that defines it: `{command} --custom-objects FILE.py`"

    def lacking(name: str) -> AttnError:
        return AttnError(
            f"{path} uses {name!r}, whose code is not in the file. Either {with_classes}; or {OWN_CODE}."
        )

    with opened(path) as contents:
        import_keras_hub_if_used(contents, str(path))
        if name := look_alike(contents, custom):
            raise AttnError(
                f"{path} uses a class {name!r} that is not Keras's layer of that name, and whose code is not "
                f"in the file. Either {with_classes}; or {OWN_CODE}."
            )
        stored = [one for one in contents.entries() if _is_unregistered(one) and _CLASS not in custom]
        if stored and not options.standard_attention:
            raise AttnError(
                f"{path} uses a class SelfAttention, whose code is not in the file. Either {with_classes}; "
                "or, if it is exactly the documented layer, with no mask, residual or other step of its "
                f"own, run `{command} --standard-attention`."
            )
        for entry in stored:
            if difference := _difference_from_documented(contents, entry):
                raise AttnError(
                    f"{path} holds a SelfAttention that is not the documented layer: {difference}. "
                    f"Instead, {with_classes}."
                )
        custom |= {_CLASS: StoredSelfAttention} if stored else {}
        is_older = contents.version < (3,)
        try:
            model = rebuild(contents, custom) if is_older else _load_current(path, contents, custom)
        except UnknownClass as error:
            raise lacking(str(error)) from None
        except Exception as error:  # Keras raises many kinds for a bad file
            if unknown := re.search(_UNKNOWN, str(error)):
                raise lacking(unknown[1]) from None
            raise AttnError(f"cannot load {path}: {_cause(error)}. Instead, {OWN_CODE}.") from error
        notes = {_VOUCHED: stored, _REBUILT: is_older, _BY_NAME: contents.legacy is not None}
        return model, tuple(note for note, applies in notes.items() if applies)


def _load_current(path: Path, contents: Contents, custom: dict[str, Any]) -> Any:
    suffix = ".keras" if contents.legacy is None else ".h5"
    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, f"model{suffix}")
        if contents.legacy is not None and any(map(operation_of, contents.entries())):
            path = _with_modules_of_operations(path, other, custom)
        elif path.is_file() and path.suffix != suffix:  # Keras goes by the name alone
            other.symlink_to(path.resolve())
            path = other
        return keras.saving.load_model(path, custom_objects=custom, compile=False, safe_mode=True)


def _with_modules_of_operations(path: Path, copy: Path, custom: dict[str, Any]) -> Path:
    """Without them, Keras cannot read back an .h5 file that has `x + y` in it."""
    with h5py.File(shutil.copyfile(path, copy), "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for entry in entries_of(config):
            if entry["class_name"] not in custom and (kind := operation_of(entry)):
                entry["module"] = kind.__module__
        file.attrs["model_config"] = json.dumps(config)
    return copy


def _is_unregistered(entry: dict[str, Any]) -> bool:
    name = entry.get("registered_name") or entry["class_name"]
    return entry["class_name"] == name == _CLASS and keras.saving.get_registered_object(name) is None


def _difference_from_documented(contents: Contents, entry: dict[str, Any]) -> str | None:
    config, tensors = entry["config"], contents.tensors
    differences = [f"its config has {key}" for key in config if key not in _REQUIRED | _GENERIC]
    differences += [f"its config lacks {key}" for key in sorted(_REQUIRED - set(config))]
    for node in entry.get("inbound_nodes", []):
        if isinstance(node, dict) and (
            node["args"][1:] or any(v for k, v in node["kwargs"].items() if k != "training")
        ):
            differences.append("it is called with more than one input")
    if contents.legacy is None:  # Keras passes over unexpected weights here, though not in .h5 files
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
    innermost = re.split(r"(?:Exception|Error) encountered:", str(error))[-1]
    return keras_message(ValueError(innermost)).strip(" .")[:300]
