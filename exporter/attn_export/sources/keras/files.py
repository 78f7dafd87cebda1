"""Load .keras and legacy .h5 files in safe mode, with the classes that the user gives or vouches for."""

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import keras

from attn_export.data.dataset import Data
from attn_export.model.keras_private import earlier_names
from attn_export.model.keras_releases import INSTALLED, adapt, loading_as
from attn_export.model.original import Original, keras_message
from attn_export.model.self_attention import SelfAttention
from attn_export.options import CustomObjects, Options
from attn_export.sources.archives import SAVED_BY_KERAS
from attn_export.sources.keras import models
from attn_export.sources.keras.classes import (
    GENERIC,
    class_with_stock_name,
    import_keras_hub_if_used,
    lenient_constructors,
    operation_of,
)
from attn_export.sources.keras.contents import Contents, entries_of, opened, text_of
from attn_export.sources.keras.releases import advice_to_install, require_same_answers
from attn_export.sources.keras.user_code import objects_of, on_keras_3, place_of
from attn_export.sources.keras2.builder import UnknownClass, rebuild
from attn_export.sources.keras2.judge import judged_layer, judged_model
from attn_export.sources.keras2.process import Keras2Process
from attn_export.sources.keras2.sanitizer import sanitized_config, write_copy
from attn_export.sources.names import OWN_CODE
from attn_runtime.errors import AttnError

_CLASS = "SelfAttention"
_REQUIRED = {"num_heads", "d_model"}
_UNKNOWN = r"(?:Could not locate (?:class|function)|Unknown layer:|function identifier:) '?([^'\s]+)"
_STANDARD_ATTENTION = "Its SelfAttention was read as the documented layer, as --standard-attention asks."
_JUDGED = "The file is from Keras 2, so the original is tf-keras's `predict`, in float32."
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


@dataclass(frozen=True)
class Loaded:
    model: Any
    notes: tuple[str, ...]  # on what had to be assumed in reading it
    # Only from Keras 2:
    layers: Sequence[Any] = ()  # those that the file lists
    config: str | None = None  # what tf-keras may see of it
    is_standard_attention: bool = False


def open_file(path: Path, options: Options, data: Data | None) -> Original:
    with opened(path) as contents, ExitStack() as on_failure:
        loaded = load(path, contents, options)
        if loaded.config is None:
            original = models.from_object(loaded.model, options, data)
        else:
            process = Keras2Process(str(path))  # it starts while the model is being traced
            on_failure.callback(process.close)
            original = models.from_object(loaded.model, options, data)
            _load_in(process, contents, loaded, options.custom_objects)
            if original.root is loaded.model:
                original = judged_model(original, process, loaded.layers, data)
            else:
                original = judged_layer(original, process)
            original = replace(original, close=process.close)
        on_failure.pop_all()
    return replace(original, notes=(*loaded.notes, *original.notes))


def _load_in(process: Keras2Process, contents: Contents, loaded: Loaded, given: CustomObjects) -> None:
    assert loaded.config is not None
    file = None if given is None or isinstance(given, Mapping) else str(given)
    objects = keras.saving.get_custom_objects() | dict(given if isinstance(given, Mapping) else {})
    imports = {
        name: place_of(name, one)
        for name, one in _named_in(loaded.config, objects).items()
        if not (file or str(getattr(one, "__module__", "")).startswith(("keras.", "tf_keras.")))
    }
    process.ask("define", file=file, imports=imports, standard=loaded.is_standard_attention)
    copy = write_copy(contents, loaded.config, process.folder)
    process.ask("load", path=str(copy), attention_reads_masks=contents.version >= (2, 10))
    copy.unlink()


def _named_in(config: str | bytes, objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in objects.items() if json.dumps(name) in text_of(config)}


def load(path: Path, contents: Contents, options: Options) -> Loaded:
    """The model, set to compute what it did in the release that saved it."""
    is_keras_2 = contents.version < (3,)
    require_same_answers(contents, str(path))
    custom = objects_of(options.custom_objects, is_keras_2)
    if is_keras_2 and isinstance(options.custom_objects, Mapping):
        custom = on_keras_3(_named_in(contents.config_text, custom))
    command = f"attn-export {options.format} {shlex.quote(str(path))}"
    with_classes = f"add the Python file that defines it, as in `{command} --custom-objects FILE.py`"

    def missing_code(name: str) -> AttnError:
        return AttnError(
            f"{path} uses {name!r}, whose code is not in the file. Either {with_classes}; or {OWN_CODE}."
        )

    import_keras_hub_if_used(contents, str(path))
    if name := class_with_stock_name(contents, custom):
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
    applying = {_STANDARD_ATTENTION: stored, _JUDGED: is_keras_2, _BY_NAME: contents.legacy is not None}
    notes = tuple(note for note, applies in applying.items() if applies)
    try:
        with loading_as(contents.version), lenient_constructors(), earlier_names():
            if is_keras_2:
                config = sanitized_config(contents, {*custom, *keras.saving.get_custom_objects()})
                model, layers = rebuild(contents, custom)
                loaded = Loaded(model, notes, layers, config, bool(stored))
            else:
                loaded = Loaded(_load_current(path, contents, custom), notes)
    except UnknownClass as error:
        raise missing_code(str(error)) from None
    except Exception as error:  # Keras raises many kinds for a bad file
        unknown = re.search(_UNKNOWN, str(error))
        if contents.version > INSTALLED and not unknown:
            raise AttnError(
                f"cannot load {path}, which a later Keras saved: {_cause(error)}. "
                f"{advice_to_install(contents.version)}."
            ) from error
        if unknown:
            raise missing_code(unknown[1]) from None
        raise AttnError(f"cannot load {path}: {_cause(error)}. Instead, {OWN_CODE}.") from error
    adapt(loaded.model, contents.version)
    loaded.model.loss = contents.loss  # compiling could run code, and the loss says what the outputs are
    return loaded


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
    differences = [f"its config has {key}" for key in config if key not in _REQUIRED | GENERIC]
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
