"""Refuse a file whose release of Keras 3 computed something that `model/keras_releases.py` cannot repeat."""

from collections.abc import Callable
from dataclasses import dataclass

from attn_export.model.keras_releases import INSTALLED, Release
from attn_export.sources.keras.contents import Contents, Entry
from attn_runtime.errors import AttnError

SUPPORTED: tuple[Release, ...] = ((3, 15), (3, 16))  # as in pyproject.toml


@dataclass(frozen=True)
class _Change:
    release: Release  # the first that computes the new way
    what: str
    applies: Callable[[Entry], bool]
    since: Release = (0,)  # the first that computed the old way


def _layer(name: str, test: Callable[[Entry], object] = lambda config: True) -> Callable[[Entry], bool]:
    return lambda entry: entry["class_name"] == name and bool(test(entry["config"]))


def _activation(name: str) -> Callable[[Entry], bool]:
    keys = ("activation", "recurrent_activation")
    return lambda entry: entry["class_name"].lower() == name or name in map(entry["config"].get, keys)


def _has_negative_axes(config: Entry) -> bool:
    return any(axis < 0 for axis in config.get("attention_axes") or ())


_CHANGES = (
    _Change((3, 8), "RandomCrop outside training", _layer("RandomCrop"), since=(3, 6)),
    _Change((3, 8), "Solarization outside training", _layer("Solarization")),
    _Change((3, 12), "negative attention_axes", _layer("MultiHeadAttention", _has_negative_axes)),
    _Change((3, 16), "sparsemax", _activation("sparsemax")),
)


def _text(release: Release) -> str:
    return ".".join(map(str, release))


def _forces_training(entry: Entry) -> bool:
    return any(node["kwargs"].get("training") for node in entry.get("inbound_nodes", ()))


def require_same_answers(contents: Contents, label: str) -> None:
    saver = contents.version
    if saver > SUPPORTED[-1] and saver != INSTALLED:
        raise AttnError(
            f"{label} was saved by Keras {_text(saver)}, and releases change what layers compute. This "
            f"attn-export knows those up to {_text(SUPPORTED[-1])}. Upgrade attn-export; or load the model "
            f"in Keras {_text(INSTALLED)}, check its answers there, and save it again."
        )
    older, newer = sorted((saver, INSTALLED))
    changes = [one for one in _CHANGES if one.since <= older < one.release <= newer]
    if INSTALLED < (3, 16) <= saver:
        changes.append(_Change((3, 16), "a call with training=True", _forces_training))
    for entry in contents.entries():
        for change in changes:
            if isinstance(entry["config"], dict) and change.applies(entry):
                raise _refusal(label, saver, entry["config"].get("name") or entry["class_name"], change)


def advice_to_install(release: Release) -> str:
    return f"Run `pip install 'keras=={_text(release)}.*'`, and export again"


def _refusal(label: str, saver: Release, layer: str, change: _Change) -> AttnError:
    alike = [one for one in SUPPORTED if (one < change.release) == (saver < change.release)]
    advice = (
        advice_to_install(alike[0])
        if alike
        else f"The exporter needs Keras {_text(SUPPORTED[0])} or later. "
        f"Load it in Keras {_text(INSTALLED)}, check its answers there, and save it again"
    )
    return AttnError(
        f"{label} was saved by Keras {_text(saver)}, and this is Keras {_text(INSTALLED)}. Its layer "
        f"{layer!r} would give other answers here, as {_text(change.release)} changed {change.what}. "
        f"{advice}."
    )
