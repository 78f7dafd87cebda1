"""Copy a Keras 2 file for tf-keras to load, with nothing in it that could name code.

tf-keras imports what a file names, and its .h5 loader has no safe mode. So the copy may name only Keras's
own layers and the like, arithmetic, and what the user gave.
"""

import json
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py
import keras

from attn_export.sources.keras.contents import Contents
from attn_export.sources.keras2.builder import AUGMENTING, UnknownClass
from attn_export.sources.keras2.functional import OPERATORS
from attn_export.sources.keras2.operators import operator

_VALUES = ("__tuple__", "__numpy__", "__tensor__", "__ellipsis__", "__slice__", "__bytes__", "TensorShape")
_KERAS_2_ONLY = ("Functional", "Model", "Sequential", "Policy", "ThresholdedReLU", *AUGMENTING, *OPERATORS)
_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint")
_STOCK = {
    name
    for module in (keras.layers, keras.initializers, keras.regularizers, keras.constraints)
    for name, kind in vars(module).items()
    if isinstance(kind, type)
}.union(_KERAS_2_ONLY) - {"FlaxLayer", "JaxLayer", "Lambda", "TFSMLayer", "TorchModuleWrapper"}
_ACTIVATIONS = set(vars(keras.activations)) - {"get", "serialize", "deserialize"}


def _sanitized(value: Any, given: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_sanitized(one, given) for one in value]
    if not isinstance(value, dict):
        return value
    entry = {key: one for key, one in value.items() if key != "compile_config"}
    if "class_name" in entry and entry["class_name"] not in _VALUES:
        entry = _sanitized_entry(entry, given)
    return {key: _sanitized(one, given) for key, one in entry.items()}


def _sanitized_entry(entry: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    kind, config = entry["class_name"], entry.get("config")
    if kind in ("Lambda", "__lambda__"):
        raise ValueError("its Lambda is unsafe")
    name = config if kind == "function" else kind
    own = next((one for one in (entry.get("registered_name"), name) if one in given), None)
    is_stock = str(entry.get("module")).partition(".")[0] in ("keras", "tf_keras")
    if own and not is_stock:
        if "module" in entry:  # so that nothing is imported
            entry |= {"module": "builtins" if kind == "function" else None, "registered_name": own}
    elif name in ("LocallyConnected1D", "LocallyConnected2D"):
        raise ValueError(f"it is rebuilt on Keras 3, which has no {name}")
    elif name not in (_ACTIVATIONS if kind == "function" else _STOCK) or (
        not is_stock and entry.get("module") not in (None, "builtins")
    ):
        raise UnknownClass(name)
    elif kind in OPERATORS:
        operator(entry["config"]["function"])
    elif isinstance(config, dict):
        config = {key: one for key, one in config.items() if not key.endswith(_FOR_TRAINING)}
    if isinstance(config, dict) and "float" in str(config.get("dtype")):  # as in the rebuilt model
        config = config | {"dtype": "float32"}
    return entry | {"config": config}


def sanitized_config(contents: Contents, given: Collection[str]) -> str:
    return json.dumps(_sanitized(json.loads(contents.config_text), given))


def write_copy(contents: Contents, config: str, folder: Path) -> Path:
    """Under the suffix that fits its contents, which is all that tf-keras goes by."""
    if contents.archive is None:
        path = Path(shutil.copyfile(contents.legacy.filename, folder / "model.h5"))
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = config
        return path
    with zipfile.ZipFile(path := folder / "model.keras", "w") as archive:
        archive.writestr("config.json", config)
        for name in ("metadata.json", "model.weights.h5", "assets"):
            _add(archive, contents.archive / name, name)
    return path


def _add(archive: zipfile.ZipFile, item: Any, name: str) -> None:
    if item.is_dir():
        for inner in item.iterdir():
            _add(archive, inner, f"{name}/{inner.name}")
    elif item.exists():
        with item.open("rb") as source, archive.open(name, "w", force_zip64=True) as target:
            shutil.copyfileobj(source, target)
