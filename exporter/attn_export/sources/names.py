"""Tell from its name alone what kind of source a string is, without importing TensorFlow."""

import os
import re
from pathlib import Path
from typing import Any

from attn_runtime.errors import AttnError

MAX_SOURCE_BYTES = 8 << 30
OWN_CODE = "build it in Keras 3 with a SOURCE such as model.py:build, a function of yours that returns it"
_SUFFIXES = {".npz": "archive", ".safetensors": "archive", ".weights.h5": "archive"} | dict.fromkeys(
    (".keras", ".h5", ".hdf5"), "keras"
)
_UNZIPPED = ("config.json", "metadata.json", "model.weights.h5")  # what save(zipped=False) writes
_PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")


def kind_of(source: Any) -> str:
    """One of: standard, object, python, archive, keras, folder, hub."""
    if source is None:
        return "standard"
    if not isinstance(source, str | os.PathLike):
        return "object"
    text, path = os.fspath(source), Path(source)
    if re.fullmatch(r".+\.py:\w+", text):
        return "python"
    if any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")):
        raise AttnError(
            f"{text} is a TensorFlow SavedModel, which holds a traced graph and no layers to quantize. "
            f"Save the Keras model that it came from with model.save('model.keras'), or {OWN_CODE}."
        )
    if path.is_dir():
        is_unzipped = all((path / name).is_file() for name in _UNZIPPED)
        return "keras" if is_unzipped else "folder"
    kind = next((kind for suffix, kind in _SUFFIXES.items() if text.lower().endswith(suffix)), None)
    if path.suffix.lower() in _PICKLES:
        raise AttnError(f"{text} is a pickle, which could run code when opened. Save it as .safetensors.")
    if path.suffix == ".py":
        raise AttnError(f"{text} names nothing in it. Write {text}:NAME, for a layer, a model or a function.")
    if not path.exists():
        # An id needs its owner, so that a mistyped file name never goes to the network.
        if kind is None and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and not path.parent.is_dir():
            return "hub"
        raise AttnError(
            f"{text} does not exist. Expected a file, a folder, or a Hugging Face id (owner/name)."
        )
    if kind is None:
        raise AttnError(f"{text} is not a known kind of source. Expected {', '.join(_SUFFIXES)} or a folder.")
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise AttnError(f"{text} has {path.stat().st_size} bytes; the limit is {MAX_SOURCE_BYTES}.")
    return kind


def stem_of(source: str | os.PathLike[str]) -> str:
    return re.sub(
        r"(?i)(\.weights)?\.(npz|safetensors|keras|h5|hdf5|py:\w+)$", "", Path(source).name or Path.cwd().name
    )


def choose_layer(names: list[str], wanted: str | int | None, where: str) -> str:
    """The attention layer that `--layer` means: a full name, the end of one, or an index."""
    if not names:
        raise AttnError(f"{where} has no attention layer that can be exported alone.")
    text = str(wanted)
    if wanted is None:
        matches = names
    elif text in names:
        matches = [text]
    elif re.fullmatch(r"-?\d+", text):
        matches = [names[int(text)]] if -len(names) <= int(text) < len(names) else []
    else:
        matches = [name for name in names if name.endswith((f"/{text}", f".{text}"))]
    if len(matches) == 1:
        return matches[0]
    problem = (
        "has several attention layers" if wanted is None else f"has {len(matches)} layers that match {text!r}"
    )
    listing = "".join(f"\n  {index}  {name}" for index, name in enumerate(names))
    raise AttnError(f"{where} {problem}. Pick one with --layer NAME or --layer INDEX:{listing}")
