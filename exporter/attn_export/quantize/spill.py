"""Keep a large model's arrays in temporary files, so that only the layer being worked on is in memory."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from tempfile import TemporaryFile, gettempdir
from weakref import WeakSet

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

LARGE_MODEL, LARGE_ARRAY = 64 << 20, 256 << 10  # in weights, and in bytes

_MAPS: ContextVar[WeakSet[mmap.mmap] | None] = ContextVar("maps", default=None)


@contextmanager
def spilling(weights: int) -> Iterator[None]:
    """Outside this, and for a model with few weights, arrays stay in memory."""
    with _MAPS.set(WeakSet() if weights >= LARGE_MODEL else None):
        yield


def spilled(array: Array) -> Array:
    """An equal array, to be read only. Its file has no name, and lasts as long as it does."""
    maps = _MAPS.get()
    if maps is None or array.nbytes < LARGE_ARRAY or isinstance(array.base, mmap.mmap):
        return array
    is_transposed = array.flags.f_contiguous
    try:
        with TemporaryFile() as file:
            file.write(np.ascontiguousarray(array.T if is_transposed else array).data)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    except OSError as error:
        raise AttnError(
            f"cannot write a temporary file in {gettempdir()}: {error.strerror}. A large model needs up to "
            "12 bytes a parameter there. Free some room, or set TMPDIR to another folder."
        ) from None
    maps.add(mapped)
    return np.ndarray(array.shape, array.dtype, mapped, order="F" if is_transposed else "C")


def release() -> None:
    """Let go of what has been read. The arrays stay valid."""
    for mapped in _MAPS.get() or ():
        mapped.madvise(mmap.MADV_DONTNEED)
