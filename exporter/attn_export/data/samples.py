"""Turn pieces of data into clean samples, and samples into batches."""

import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from attn_export.data.dataset import Data
from attn_export.data.recogniser import Recogniser
from attn_export.data.recordings import windows_of
from attn_export.data.spectrogram import takes_audio
from attn_export.data.targets import LABELS, Positional
from attn_export.model.original import Forward, Original
from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Lengths, Role, Signature
from attn_runtime.bundle.task import Images, Task, Text
from attn_runtime.errors import AttnError
from attn_runtime.tasks import images, raw
from attn_runtime.tasks.speech.decoding import FEATURES, TOKENS

MAX_WAITING_BATCHES, MAX_SHORT_ROWS = 8, 32


def samples_of(data: Data, original: Original, notes: list[str]) -> Iterator[Arrays]:
    """Samples of one row each, at their own lengths."""
    return (sample for sample, *_ in numbered_samples(data, original, notes))


def _without_labels(signature: Signature, piece: Any) -> tuple[Any, Arrays]:
    """Labels are among the arrays as `y`, or under an output's name. Beside them one input needs no name."""
    if isinstance(piece, Positional) and len(piece) == len(signature.inputs):
        return {spec.name: one for spec, one in zip(signature.inputs, piece.values(), strict=True)}, {}
    names = {LABELS, *(spec.name for spec in signature.outputs)} - {spec.name for spec in signature.inputs}
    if not isinstance(piece, dict) or names.isdisjoint(piece) or names.issuperset(piece):
        return piece, {}
    given, labels = (
        {name: piece[name] for name in piece if (name in names) == side} for side in (False, True)
    )
    return next(iter(given.values())) if len(given) == 1 else given, labels


def numbered_samples(
    data: Data, original: Original, notes: list[str]
) -> Iterator[tuple[Arrays, int, int, Arrays]]:
    """Each sample, its row in its piece, the piece's number of rows, and the labels among its arrays."""
    signature, settings = original.signature, original.task.preprocessor
    for piece in _as_arrays(data, original, notes):
        try:
            given, labels = _without_labels(signature, piece)
            named, _ = inputs.with_batch_axis(signature, raw.preprocess(signature, settings, given))
            rows = max(max(len(array) if array.ndim else 1 for array in named.values()), 1)
            for row in range(rows):
                one = {name: array[row : row + 1] if array.ndim else array for name, array in named.items()}
                arrays, _, lengths = inputs.validate(signature, one)
                signature.graph_for(lengths)
                if original.longest_sample:
                    arrays = inputs.trim(signature, signature.inputs, arrays, (original.longest_sample,))
                if isinstance(original, Recogniser) and TOKENS not in one:
                    arrays[TOKENS] = original.own_tokens(arrays[FEATURES])
                # Copies, which let the piece be freed.
                yield {spec.name: arrays[spec.name].copy() for spec in signature.inputs}, row, rows, labels
        except AttnError as error:
            raise AttnError(f"{data.label} does not fit the model: {error}") from None
    notes[:0] = data.notes


def _as_arrays(data: Data, original: Original, notes: list[str]) -> Iterable[Any]:
    """Text, images and audio go through the code that prepares them on the device."""
    settings, spec = original.task.preprocessor, original.signature.inputs[0]
    if not (data.is_text or data.is_images or data.is_audio):
        return data.pieces
    is_path = data.is_text and os.path.isfile(str(data.first))  # noqa: PTH113
    if takes_audio(settings) and (data.is_audio or is_path):
        return windows_of(data.pieces, original, data.label, notes)
    if isinstance(settings, Images) and (data.is_images or is_path):
        return (
            {spec.name: images.prepare(settings, spec, one, "an image of the data")} for one in data.pieces
        )
    if data.is_text and original.read_text:
        return original.read_text(map(partial(text_item, original.task), data.pieces), notes)
    found = (
        f"is text, and this source {'takes audio' if takes_audio(settings) else 'has no tokenizer'}"
        if data.is_text
        else f"holds {'audio' if data.is_audio else 'images'}, and this source takes none"
    )
    expected = ", ".join(f"{one.name} {one.shape_text()}" for one in original.signature.inputs)
    accepted = {
        "text": original.read_text,
        "a folder of images": isinstance(settings, Images),
        "a folder of recordings": takes_audio(settings),
    }
    others = "".join(f"{form}, or " for form, is_accepted in accepted.items() if is_accepted)
    raise AttnError(f"{data.label} {found}. Give {others}.npy or .npz arrays: {expected}.")


def text_item(task: Task, item: Any) -> Any:
    """Two strings are a text and its target, unless the model takes pairs and the second is no label."""
    takes_pairs = isinstance(task.preprocessor, Text) and task.preprocessor.pairs != "refused"
    return item[0] if isinstance(item, tuple) and (not takes_pairs or item[1] in task.labels) else item


def sample_bytes(signature: Signature) -> int:
    """Of the longest graph's inputs and outputs, but for logits, which are thinned before they are kept."""
    sizes = signature.sizes(signature.graphs[-1])
    specs = (*signature.inputs, *signature.outputs)
    shapes = (spec.shape[1:] for spec in specs if spec.role is not Role.LOGITS)
    longest = max(sizes.values(), default=1)
    return sum(
        4 * math.prod(one if isinstance(one, int) else sizes.get(one, longest) for one in shape)
        for shape in shapes
    )


def batches_of(samples: Iterable[Arrays], original: Original, padded: bool = False) -> Iterator[Arrays]:
    """Padding the samples to their graphs first gives fewer, fuller batches."""
    signature = original.signature
    if padded:
        samples = (
            inputs.pad(signature, one, signature.graph_for(signature.lengths_of(one))) for one in samples
        )
    return map(inputs.concatenate, groups_of(samples, original))


def groups_of[Sample: Arrays](samples: Iterable[Sample], original: Original) -> Iterator[list[Sample]]:
    """Samples of equal length, as many as the original can run at once."""
    signature, rows = original.signature, original.rows_at_once
    waiting: dict[Lengths, list[Sample]] = {}
    for sample in samples:
        waiting.setdefault(signature.lengths_of(sample), []).append(sample)
        fullest = max(waiting, key=lambda key: len(waiting[key]))
        # `rows` is for the longest graph, and shorter samples need that much less memory.
        longest = 2 * original.longest_sample if original.longest_sample else math.prod(signature.graphs[-1])
        shorter = longest // math.prod(fullest) if original.any_batch else 1
        if (
            len(waiting[fullest]) >= min(rows * shorter, max(rows, MAX_SHORT_ROWS))
            or sum(map(len, waiting.values())) > MAX_WAITING_BATCHES * rows * shorter
        ):
            yield waiting.pop(fullest)
    yield from waiting.values()


def in_batches(original: Original, forward: Forward, arrays: Arrays, positions: int | None = None) -> Arrays:
    """Run any number of rows, a few at a time."""
    rows, step = inputs.row_count(arrays), original.rows_at_once
    parts = (inputs.take_rows(arrays, slice(start, start + step)) for start in range(0, rows, step))
    return inputs.concatenate([original.run(forward, part, positions) for part in parts])
