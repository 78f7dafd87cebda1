"""Put the tensors of a Keras 2 file into the rebuilt layers. Each must have one place, and each place one."""

import re
from collections import Counter
from typing import Any

import keras

from attn_export.model.keras_private import own_variables
from attn_export.model.patches import walk
from attn_export.sources.keras.contents import Contents, text_of
from attn_export.sources.tensor_files import read_dataset

_WITH_VOCABULARY = (keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization)


def load_weights(body: Any, contents: Contents) -> None:
    pairs = _by_path(body, contents) if contents.legacy is None else _by_order(body, contents)
    for variable, name in pairs:
        value = read_dataset(contents.tensors[name])
        if value.shape != tuple(variable.shape):
            raise ValueError(f"{name} has shape {list(value.shape)}; expected {list(variable.shape)}")
        variable.assign(value)
    filled = {id(variable) for variable, _ in pairs}
    for variable in body.weights:
        if id(variable) not in filled:
            raise ValueError(f"it has no values for {variable.path}")
    for layer in walk(body).values():
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            layer.finalize_state()


def _trainable_and_frozen(layer: Any) -> tuple[list[Any], list[Any]]:
    if not isinstance(getattr(layer, "layers", None), list):
        return layer.trainable_weights, layer.non_trainable_weights
    parts = list(map(_trainable_and_frozen, layer.layers))
    trainable, frozen = ([variable for part in parts for variable in part[side]] for side in (0, 1))
    return (trainable, frozen) if layer.trainable else ([], trainable + frozen)


def _listed(group: Any, title: str) -> list[str]:
    """A long list is stored in numbered pieces."""
    keys = sorted((key for key in group.attrs if key.startswith(title)), key=lambda key: (len(key), key))
    return [text_of(name) for key in keys for name in group.attrs[key]]


def _by_order(body: Any, contents: Contents) -> list[tuple[Any, str]]:
    """An .h5 file lists each outermost layer's tensors: the trainable ones, then the others."""
    pairs: list[tuple[Any, str]] = []
    top = contents.legacy["model_weights"]
    groups = [top[name] for name in _listed(top, "layer_names") if _listed(top[name], "weight_names")]
    layers = [layer for layer in body.layers if layer.weights]
    if len(groups) != len(layers):
        raise ValueError(f"it has tensors for {len(groups)} layers; expected {len(layers)}")
    for layer, group in zip(layers, groups, strict=True):
        trainable, frozen = _trainable_and_frozen(layer)
        variables = list({id(variable): variable for variable in trainable + frozen}.values())
        names = [f"{group.name[1:]}/{name}" for name in _listed(group, "weight_names")]
        if len(names) != len(variables):
            raise ValueError(f"layer {layer.name!r} has {len(names)} tensors; expected {len(variables)}")
        pairs += zip(variables, names, strict=True)
    return pairs


def _member(owner: Any, name: str) -> Any:
    """A layer's attribute; or one of a list of layers, which go by class and number."""
    if isinstance(owner, keras.layers.Layer):
        return owner.layers if name == "layers" else vars(owner).get(name)
    counts: Counter[str] = Counter()
    for layer in owner.values() if isinstance(owner, dict) else owner or ():
        kind = type(layer).__name__.lower().replace("_", "")
        if f"{kind}{counts[kind] or ''}" == name.replace("_", ""):
            return layer
        counts[kind] += 1
    return None


def _by_path(body: Any, contents: Contents) -> list[tuple[Any, str]]:
    """A .keras file keeps each layer's own tensors under the attributes that lead to it."""
    pairs = []
    for name in contents.tensors:
        *path, _, index = re.split(r"[/\\]", name.replace("_layer_checkpoint_dependencies", "layers"))
        if path[:1] != ["layers"]:  # the optimizer's and the metrics'
            continue
        owner = body
        for part in path:
            owner = _member(owner, part)
        variables = own_variables(owner) if isinstance(owner, keras.layers.Layer) else []
        if int(index) >= len(variables):
            raise ValueError(f"no layer has a place for its tensor {name}")
        pairs.append((variables[int(index)], name))
    assert contents.archive is not None
    _load_vocabularies(body, contents.archive / "assets")
    return pairs


def _load_vocabularies(owner: Any, folder: Any) -> None:
    for item in folder.iterdir() if folder.exists() else ():
        if item.is_dir():
            _load_vocabularies(_member(owner, item.name), item)
        elif item.name == "vocabulary.txt" and isinstance(owner, _WITH_VOCABULARY):
            words = item.read_bytes().decode().split("\n")
            owner.set_vocabulary(list(map(int, words)) if isinstance(owner, _WITH_VOCABULARY[0]) else words)
