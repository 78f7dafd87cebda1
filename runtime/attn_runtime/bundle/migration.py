"""Turn the manifest of an earlier format version into today's. No other code knows of old versions."""

from __future__ import annotations

from typing import Any

Fields = dict[str, Any]

_ROLES = {
    "token_type_ids": "segments",
    "pixel_values": "pixels",
    "input_features": "spectrogram",
    "attention_weights": "attention",
}


def _with_role(spec: Fields) -> Fields:
    plain = "mask" if "mask" in spec["name"] else "tokens" if spec["limit"] else "values"
    return {**spec, "role": _ROLES.get(spec["name"], plain)}


def _entry(signature: Fields) -> Fields:
    axis = {"name": "seq", "lengths": signature["lengths"], "pads": signature["pads"]}
    return {
        "inputs": list(map(_with_role, signature["inputs"])),
        "outputs": list(map(_with_role, signature["outputs"])),
        "batch": signature["batch"],
        "axes": [] if signature["lengths"] == [0] else [axis],
        "state": [],
    }


def _task(fields: Fields) -> Fields:
    task = dict(fields["task"])
    stated, first = task.pop("preprocessing"), fields["signature"]["inputs"][0]["name"]
    if task["kind"] == "classification":
        task["scoring"] = "sigmoid" if stated.get("multi_label") or len(task["labels"]) == 1 else "softmax"
    if "tokenizer.json" in fields["files"]:
        # Without this input, there is no telling a model that has no segments from one that lost them.
        has_segments = any(spec["name"] == "token_type_ids" for spec in fields["signature"]["inputs"])
        preprocessor = {
            "kind": "text",
            "normal_form": "NFC",
            "pairs": "allowed" if has_segments else "refused",
        }
    else:
        kinds = {"pixel_values": "images", "input_features": "audio"} if stated else {}
        preprocessor = {"kind": kinds.get(first, "arrays")}
    return {**task, "preprocessor": {**preprocessor, "stated": stated}}


def from_version_1(fields: Fields) -> Fields:
    samples = fields["samples"]
    return {
        **{key: value for key, value in fields.items() if key != "signature"},
        "samples": {**samples, "stored": samples["origin"]},
        "entries": [_entry(fields["signature"])],
        "task": _task(fields),
    }
