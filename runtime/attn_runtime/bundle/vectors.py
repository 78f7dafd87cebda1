"""vectors.npz: inputs, the original's outputs and the exporting host's, as `CASE/ROLE/TENSOR`."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

import numpy as np

from attn_runtime.arrays import Arrays, npz_bytes, reading
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import VECTORS_FILE

INPUT, ORIGINAL = "input", "original"  # every other role is the name of a variant


def pack(roles: Mapping[str, Sequence[Arrays]]) -> bytes:
    return npz_bytes(
        {
            f"{case}/{role}/{name}": array
            for role, cases in roles.items()
            for case, arrays in enumerate(cases)
            for name, array in arrays.items()
        }
    )


def unpack(content: bytes) -> dict[str, list[Arrays]]:
    roles: dict[str, dict[str, Arrays]] = {INPUT: {}, ORIGINAL: {}}
    with reading(VECTORS_FILE), np.load(io.BytesIO(content), allow_pickle=False) as archive:
        for key, array in archive.items():
            case, role, name = key.split("/", 2)
            roles.setdefault(role, {}).setdefault(case, {})[name] = array
    return {role: list(cases.values()) for role, cases in roles.items()}


def read(bundle: Bundle) -> dict[str, list[Arrays]]:
    return unpack(bundle.read(VECTORS_FILE))
