"""What goes through the pipes: a line of JSON, then arrays as an .npz file. Neither can hold code."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from attn_runtime.arrays import Array


def send(pipe: IO[bytes], fields: dict[str, Any], arrays: Sequence[Any] = ()) -> None:
    np.savez(packed := io.BytesIO(), *arrays)
    pipe.write(json.dumps([fields, packed.tell()]).encode() + b"\n")
    pipe.write(packed.getbuffer())
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], list[Array]]:
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields, size = json.loads(line)
    if len(packed := pipe.read(size)) < size:
        raise EOFError
    return fields, list(np.load(io.BytesIO(packed), allow_pickle=False).values())
