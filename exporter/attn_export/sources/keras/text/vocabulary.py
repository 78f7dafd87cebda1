"""Put a TextVectorization layer's vocabulary and settings in the bundle, once they give Keras's own ids."""

import json
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Original, Tensors
from attn_export.options import TEXT_LENGTHS, Options
from attn_export.sources.keras.text.standardizer import steps_of, unsupported_text_step
from attn_export.sources.keras.text.text_input import TextInput
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.bundle.task import Text
from attn_runtime.errors import AttnError
from attn_runtime.tasks.vectorizer import UNKNOWN, Vectorizer

_EDGE_CASES = (*string.punctuation, *string.whitespace, "\u00a0", "É", "ß", "İ", "Σ", "語", "7", "<br />", "")
_PROBE_WORDS = 2000


def text_signature(text_input: TextInput, options: Options, at: Callable[[Options], Signature]) -> Signature:
    """`at` gives the signature for some options. Short texts get short graphs if padding changes nothing."""
    cut_at = text_input.layer.get_config()["output_sequence_length"]
    if cut_at and options.lengths[-1:] not in ((), (cut_at,)):
        raise AttnError(
            f"--seq-len must end at {cut_at}, the output_sequence_length of {text_input.layer.name!r}."
        )
    longest = cut_at or TEXT_LENGTHS[-1]
    shorter = () if options.is_integer_only else (length for length in TEXT_LENGTHS if length < longest)
    wanted = options.lengths or (*shorter, longest)
    signature = at(replace(options, seq_len=wanted))
    if signature.pads and not (cut_at and any(spec.length_axes for spec in signature.outputs)):
        return signature
    if not cut_at and len(options.lengths) != 1:
        raise AttnError(
            f"layer {text_input.layer.name!r} has no output_sequence_length, and padding changes this "
            "model's results. Give one --seq-len N, and every text is padded to N tokens."
        )
    signature = at(replace(options, seq_len=wanted[-1]))
    return replace(signature, axes=tuple(replace(axis, pads=False) for axis in signature.axes))


def with_text(original: Original, text_input: TextInput) -> Original:
    signature, config = original.signature, text_input.layer.get_config()
    steps, widths = steps_of(config["standardize"]), config["ngrams"] or 1
    try:
        vocabulary = list(map(str, text_input.layer.get_vocabulary()))
    except UnicodeDecodeError:
        raise unsupported_text_step(
            f"layer {text_input.layer.name!r}", "its vocabulary is not valid text"
        ) from None
    if len(vocabulary) <= 2:
        raise AttnError(f"layer {text_input.layer.name!r} has no vocabulary. Call its `adapt` first.")
    settings = {
        "input": text_input.input,
        "steps": steps,
        "split": config["split"],
        "ngrams": list(range(1, widths + 1) if isinstance(widths, int) else widths),
        "cut_at": config["output_sequence_length"],
        "pad_to": None if signature.pads else signature.lengths[-1],
        "vocabulary": vocabulary,
    }
    _require_same_ids(text_input, Vectorizer(json.dumps(settings | {"pad_to": None})), vocabulary)
    settings["steps"] = [*text_input.steps, *steps]
    definition = json.dumps(settings, ensure_ascii=False, separators=(",", ":"))
    original = replace(
        original, tokenizer=definition, task=replace(original.task, preprocessor=Text(scheme="keras"))
    )
    if signature.inputs[1:]:
        note = f"Input {text_input.input!r} takes ids. `tokenizer.encode` makes them; add the other inputs."
        return replace(original, notes=(*original.notes, note))
    if settings["cut_at"] and signature.pads:
        original = replace(original, judge=partial(_padded_as_by_keras, original, settings["cut_at"]))
    return replace(original, read_text=partial(_samples, definition, signature.lengths[-1]))


def _padded_as_by_keras(original: Original, length: int, inputs: Tensors) -> Tensors:
    return original.forward(
        {name: tf.pad(ids, [(0, 0), (0, length - ids.shape[1])]) for name, ids in inputs.items()}
    )


def probe_texts(vocabulary: list[str]) -> list[str]:
    random = np.random.default_rng(0)
    words = [vocabulary[index] for index in random.integers(2, len(vocabulary), _PROBE_WORDS)]
    marks = [_EDGE_CASES[index % len(_EDGE_CASES)] for index in range(len(words))]
    triples = zip(words, marks, reversed(words), strict=True)
    return [
        f"{first}{mark}{last.title()} {mark} {first.upper()} {last}{mark}" for first, mark, last in triples
    ]


def _require_same_ids(text_input: TextInput, vectorizer: Vectorizer, vocabulary: list[str]) -> None:
    texts = probe_texts(vocabulary)
    for text, row in zip(texts, text_input.layer(tf.constant(texts)).numpy(), strict=True):
        ours, theirs = (np.trim_zeros(np.array(ids), "b").tolist() for ids in (vectorizer.ids(text), row))
        if ours != theirs:
            raise unsupported_text_step(
                f"layer {text_input.layer.name!r}", f"it turns {text!r} into {theirs}, not {ours}"
            )


def _samples(definition: str, length: int, lines: Iterable[Any], notes: list[str]) -> Iterator[Arrays]:
    vectorizer, cut, unknown = Vectorizer(definition), 0, 0
    for line in lines:
        sample = vectorizer.encode(line, length, truncate=True)
        ids = vectorizer.ids(line)
        if max(ids, default=0) <= UNKNOWN:  # it shows nothing, and a mean over no tokens is NaN
            unknown += 1
            continue
        cut += len(ids) > length
        yield sample
    if unknown:
        notes.append(f"{unknown} line(s) of the data had no token of the vocabulary, and were left out.")
    if cut:
        notes.append(f"{cut} line(s) of the data had over {length} tokens; only their starts were used.")
