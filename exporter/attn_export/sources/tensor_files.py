"""Named tensors in .npz, .safetensors and HDF5 files, read one at a time and checked."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import ml_dtypes  # also teaches NumPy bfloat16, which safetensors asks for by name
import numpy as np
import safetensors

from attn_export.quantize.weights import Linear
from attn_runtime.arrays import Array, reading
from attn_runtime.errors import AttnError, first_line


class TensorFile:
    def __init__(self, label: str, readers: dict[str, Callable[[], Any]]) -> None:
        self.label, self._readers = label, readers
        self.names = list(readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def get(self, name: str, *shape: int | None) -> Array:
        """A finite float32 tensor. A size of None matches any; with no sizes, any shape does."""
        if name not in self:
            raise AttnError(
                f"{self.label} has no tensor {name!r}. It has {_some(self.names)}. Save that one too."
            )
        with _explained(self.label):
            stored = read_dataset(self._readers[name]())
        if "float" not in stored.dtype.name or stored.dtype.itemsize == 1:
            raise AttnError(
                f"{name} in {self.label} has type {stored.dtype}; expected float16, bfloat16 or wider."
            )
        fits = len(shape) == stored.ndim and all(
            size in (None, found) for size, found in zip(shape, stored.shape, strict=True)
        )
        if not stored.size or (shape and not fits):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise AttnError(f"{name} in {self.label} has shape {list(stored.shape)}; expected [{expected}].")
        array = stored.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise AttnError(
                f"{name} in {self.label} holds NaN or infinity. Use a checkpoint from before that."
            )
        return array

    def torch_linear(self, prefix: str, inputs: int | None = None, outputs: int | None = None) -> Linear:
        """PyTorch stores kernels as [out, in], and may have no bias."""
        kernel = self.get(f"{prefix}.weight", outputs, inputs).T
        bias = self.get(f"{prefix}.bias", kernel.shape[1]) if f"{prefix}.bias" in self else None
        return Linear.of(kernel, bias)

    def renamed(self, rename: Callable[[str], str]) -> TensorFile:
        return TensorFile(self.label, {rename(name): reader for name, reader in self._readers.items()})


def read_dataset(dataset: Any) -> Array:
    """Neither .npz nor HDF5 knows bfloat16, so they keep it as two opaque bytes."""
    stored = np.asarray(dataset)
    return stored.view(ml_dtypes.bfloat16) if stored.dtype == np.dtype("V2") else stored


def _some(names: Sequence[str]) -> str:
    return (", ".join(names[:8]) or "none") + (f" and {len(names) - 8} more" if len(names) > 8 else "")


@contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        with reading(label):
            yield
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise AttnError(f"cannot read {label}: {first_line(error)}. Save or download it again.") from None


def hdf5_datasets(file: Path | IO[bytes], stack: ExitStack) -> dict[str, Any]:
    """Every dataset stored in the file itself, by path."""
    found: dict[str, Any] = {}
    stack.enter_context(h5py.File(file, "r")).visititems(found.__setitem__)
    return {
        name: item
        for name, item in found.items()
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual
    }


def _read_safetensor(path: Path, name: str) -> Array:
    """Opened anew, as what has been read stays in memory for as long as the file is open."""
    with safetensors.safe_open(path, "numpy") as opened:
        return np.asarray(opened.get_tensor(name))


@contextmanager
def open_tensors(*paths: Path) -> Iterator[TensorFile]:
    readers: dict[str, Callable[[], Any]] = {}
    with ExitStack() as stack:
        for path in paths:
            with _explained(str(path)):
                if path.suffix.lower() == ".safetensors":
                    opened: Any = stack.enter_context(safetensors.safe_open(path, "numpy"))
                    readers |= {name: partial(_read_safetensor, path, name) for name in opened.keys()}  # noqa: SIM118
                elif path.suffix.lower() == ".npz":
                    if not zipfile.is_zipfile(path):
                        raise ValueError("it is pickled, cut short or not an archive")
                    opened = stack.enter_context(np.load(path, allow_pickle=False))
                    readers |= {name: partial(opened.__getitem__, name) for name in opened.files}
                else:
                    readers |= {name: item.__array__ for name, item in hdf5_datasets(path, stack).items()}
        yield TensorFile(str(paths[0]), readers)
