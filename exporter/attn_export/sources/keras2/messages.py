"""What the two processes exchange: JSON, then arrays as an .npz file. Neither can hold code."""

import io
import json
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from attn_runtime.arrays import Array


def send(connection: Connection, fields: dict[str, Any], arrays: Sequence[Any] = ()) -> None:
    np.savez(packed := io.BytesIO(), *arrays)
    connection.send_bytes(json.dumps(fields).encode())
    connection.send_bytes(packed.getbuffer())


def receive(connection: Connection) -> tuple[dict[str, Any], list[Array]]:
    fields, packed = json.loads(connection.recv_bytes()), io.BytesIO(connection.recv_bytes())
    return fields, list(np.load(packed, allow_pickle=False).values())
