"""Read a saved model's description and tensors, in any of Keras's containers, without building anything."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from attn_export.sources.tensor_files import hdf5_datasets
from attn_runtime.errors import AttnError, first_line

Entry = dict[str, Any]  # one object's class_name and config


@dataclass(frozen=True)
class Contents:
    config: Entry
    config_text: str | bytes  # as it is in the file
    version: tuple[int, ...]  # of the Keras that wrote it
    tensors: dict[str, Any]  # by path, not yet read
    legacy: Any  # the open file, if it is one HDF5 file; those give no class's module
    archive: Path | zipfile.Path | None  # else the top of the archive or folder

    @property
    def loss(self) -> Any:
        """What the model was compiled with, as plain data."""
        if self.legacy is None:
            return (self.config.get("compile_config") or {}).get("loss")
        return json.loads(self.legacy.attrs.get("training_config", "{}")).get("loss")

    def entries(self) -> Iterator[Entry]:
        return entries_of(self.config)


def entries_of(config: Any) -> Iterator[Entry]:
    if isinstance(config, dict) and isinstance(config.get("class_name"), str) and "config" in config:
        yield config
    inside = (
        config.values() if isinstance(config, dict) else config if isinstance(config, list | tuple) else ()
    )
    for inner in inside:
        yield from entries_of(inner)


def text_of(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _version(text: str | bytes) -> tuple[int, ...]:
    return tuple(map(int, text_of(text).split(".")[:2]))


def _plain_value(entry: dict[str, Any]) -> Any:
    """What Keras wrapped because JSON has no form for it."""
    kind, config = entry.get("class_name"), entry.get("config", ())
    if kind in ("__tuple__", "TensorShape"):
        return tuple(entry.get("items") or (config["value"] if isinstance(config, dict) else config))
    if kind in ("__numpy__", "__tensor__") and isinstance(config, dict):
        return np.array(config["value"], str if config["dtype"] == "string" else config["dtype"]).tolist()
    return ... if kind == "__ellipsis__" else entry


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """Goes by what the file is: before release 2.12, a name that ended in .keras held HDF5."""
    with ExitStack() as stack:
        try:
            if path.is_dir() or not h5py.is_hdf5(path):
                top = path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
                config = json.loads(text := (top / "config.json").read_bytes(), object_hook=_plain_value)
                version = _version(json.loads((top / "metadata.json").read_bytes())["keras_version"])
                weights = stack.enter_context((top / "model.weights.h5").open("rb"))
                contents = Contents(config, text, version, hdf5_datasets(weights, stack), None, top)
            else:
                file = stack.enter_context(h5py.File(path, "r"))
                config = json.loads(text := file.attrs["model_config"], object_hook=_plain_value)
                version = _version(file.attrs["keras_version"])
                contents = Contents(config, text, version, hdf5_datasets(path, stack), file, None)
        except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise AttnError(
                f"{path} is not a whole Keras model ({first_line(error)}). "
                "Save it with model.save('model.keras'); "
                "a file of weights alone must be named *.weights.h5."
            ) from None
        yield contents
