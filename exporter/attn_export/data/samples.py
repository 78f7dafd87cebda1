"""Turn pieces of data into clean samples, and samples into batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from attn_export.data.reading import Data
from attn_export.original import Forward, Original
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.errors import AttnError
from attn_runtime.manifest import Signature


def samples_of(data: Data, original: Original, notes: list[str]) -> Iterator[Arrays]:
    """Samples of one row each, padded to the graph that would run them."""
    signature, pieces = original.signature, data.pieces
    if data.is_text:
        if original.read_text is None:
            expected = ", ".join(f"{spec.name} {spec.shape_text()}" for spec in signature.inputs)
            raise AttnError(
                f"{data.label} is text, and this source has no tokenizer. Give .npy or .npz arrays: "
                f"{expected}."
            )
        pieces = original.read_text(pieces, notes)
    for piece in pieces:
        try:
            named, _ = inputs.with_batch_axis(signature, piece)
            for row in range(max(max(len(array) if array.ndim else 1 for array in named.values()), 1)):
                one = {name: array[row : row + 1] if array.ndim else array for name, array in named.items()}
                arrays, _, length = inputs.validate(signature, one)
                yield inputs.pad(signature.inputs, arrays, inputs.graph_length(signature, length))
        except AttnError as error:
            raise AttnError(f"{data.label} does not fit the model: {error}") from None


def length_of(signature: Signature, arrays: Arrays) -> int:
    sizes = (arrays[spec.name].shape[axis] for spec in signature.inputs for axis in spec.seq_axes)
    return next(sizes, 0)


def batches_of(samples: Iterable[Arrays], original: Original) -> Iterator[Arrays]:
    waiting: dict[int, list[Arrays]] = {}
    for sample in samples:
        length = length_of(original.signature, sample)
        waiting.setdefault(length, []).append(sample)
        if len(waiting[length]) == original.rows_at_once:
            yield inputs.concatenate(waiting.pop(length))
    yield from map(inputs.concatenate, waiting.values())


def in_batches(original: Original, forward: Forward, arrays: Arrays) -> Arrays:
    """Run any number of rows, a few at a time."""
    rows, step = inputs.row_count(arrays), original.rows_at_once
    parts = (inputs.take_rows(arrays, slice(start, start + step)) for start in range(0, rows, step))
    return inputs.concatenate([original.run(forward, part) for part in parts])
