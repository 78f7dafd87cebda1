"""Make tf-keras the reference for a rebuilt model, once the two agree on inputs with padding and masks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.data.dataset import Data
from attn_export.model.attention_layers import read_weights
from attn_export.model.keras_private import get_keras_mask
from attn_export.model.original import Original, Tensors
from attn_export.model.patches import recorded_calls, walk
from attn_export.model.self_attention import SelfAttention
from attn_export.sources.keras.probes import random_probe, users_probe
from attn_export.sources.keras.text.text_input import vectorizers
from attn_export.sources.keras.text.vocabulary import probe_texts
from attn_export.sources.keras2.process import Keras2Process
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role
from attn_runtime.errors import AttnError
from attn_runtime.verify.measures import energy

_SAME_DB = 70
_LEVELS = (1.0, 100.0)  # of standardised values, and of raw ones such as pixels
_PADDED = (slice(0), slice(-2, None), slice(1), slice(1, 2))  # nowhere, behind, in front, in between
_ADVICE = "Build the model in Keras 3, load its weights, check its answers there, and export that."


def _differs(ours: Array, theirs: Array, allowance: float = 0.0) -> bool:
    if ours.size != theirs.size:
        return True
    ours, theirs = (np.ravel(one).astype(np.float64) for one in (ours, theirs))
    finite = np.isfinite(theirs)
    limit = energy(theirs[finite]) * 10 ** (-_SAME_DB / 10) + allowance
    return bool((np.isfinite(ours) != finite).any() or energy(ours[finite] - theirs[finite]) > limit)


def judged_layer(original: Original, process: Keras2Process) -> Original:
    """For one attention layer, of which `original.root` is a copy."""
    weights, signature = read_weights(original.root), original.signature
    process.ask("choose", [weights.query.kernel])
    x = np.random.default_rng(0).normal(size=(2, max(signature.lengths[-1], 2), weights.query.inputs))
    ours, theirs = SelfAttention.from_weights(weights)(x), process.ask("attend", [x.astype(np.float32)])[1]
    if any(map(_differs, map(np.asarray, ours), theirs, strict=True)):
        raise AttnError(
            f"layer {original.name!r} of {process.label} is not standard self-attention in Keras 2, which "
            f"saved it. {_ADVICE}"
        )
    if original.judge is None:  # it is exported with masks that its own class does not have
        return original

    def judge(given: Tensors) -> Tensors:
        arrays = [given[spec.name] for spec in signature.inputs]
        output, *rest = process.ask("attend", arrays, causal=original.root.causal)[1]
        results = {"output": output.reshape(*arrays[0].shape[:2], -1)}
        if signature.outputs[1:]:
            results["attention_weights"] = rest[0] if rest else original.forward(given)["attention_weights"]
        return results

    return replace(original, judge=judge)


def judged_model(
    original: Original, process: Keras2Process, layers: Sequence[Any], data: Data | None
) -> Original:
    """`layers` are those that the file lists, in its order."""
    signature = original.signature
    for layer in vectorizers(original.root).values():
        _require_same_ids(layer, process)

    def judge(given: Tensors) -> Tensors:
        results = process.ask("predict", [given[spec.name] for spec in signature.inputs])[1]
        return {spec.name: one for spec, one in zip(signature.outputs, results, strict=True)}

    for probe in _probes(original, data):
        ours, theirs = (original.run(one, probe) for one in (original.forward, judge))
        for name in (name for name in ours if _differs(ours[name], theirs[name])):
            if _differs(ours[name], theirs[name], _rounding_noise(original, probe, name)):
                raise AttnError(
                    f"{process.label} is from Keras 2, and Keras 3, from which the file is converted, cannot "
                    f"give its answers: {_first_difference(original, process, layers, probe)}. {_ADVICE}"
                )
    return replace(original, judge=judge)


def _require_same_ids(layer: Any, process: Keras2Process) -> None:
    vocabulary = list(map(str, layer.get_vocabulary()))
    texts = [*probe_texts(vocabulary), *vocabulary]
    (theirs,) = process.ask("vectorize", texts=texts)[1]
    for text, *rows in zip(texts, layer(tf.constant(texts)).numpy(), theirs, strict=True):
        here, there = (np.trim_zeros(row, "b").tolist() for row in rows)
        if here != there:
            raise AttnError(
                f"layer {layer.name!r} of {process.label} turns {text!r} into {there} in Keras 2, "
                f"which saved it, and into {here} in Keras 3. {_ADVICE}"
            )


def _probes(original: Original, data: Data | None) -> Iterator[Arrays]:
    """The user's first sample, then made-up ones: unpadded, padded, and short if the file will pad them."""
    signature, random = replace(original.signature, batch=1), np.random.default_rng(0)
    yield from users_probe(signature, data)
    maskings = [one for one in walk(original.root).values() if isinstance(one, keras.layers.Masking)]
    lengths = signature.graphs[-1 if original.tokenizer else 0]  # Keras pads a text to the longest
    sample = partial(random_probe, signature, lengths, random=random, varied=True)
    yield from map(sample, _LEVELS)
    for filler in {0.0, *(float(one.mask_value) for one in maskings)}:
        # Each input is padded at the same places, and then each at other ones.
        for start, step in ((1, 0), (2, 0), (3, 0), (1, 1), (0, 1))[: 5 if signature.inputs[1:] else 3]:
            probe = sample(1.0)
            for index, spec in enumerate(signature.inputs):
                if len(spec.shape) > 1 and probe[spec.name].shape[1] > 2:
                    is_data = spec.role is Role.VALUES and spec.dtype == "float32"
                    probe[spec.name][:, _PADDED[(start + step * index) % 4]] = filler if is_data else 0
            yield probe
    if any(axis.pads for axis in signature.axes):
        pairs = zip(signature.axes, lengths, strict=True)
        short = tuple((length + 1) // 2 if axis.pads else length for axis, length in pairs)
        yield inputs.trim(signature, signature.inputs, sample(1.0), short)


def _rounding_noise(original: Original, probe: Arrays, name: str) -> float:
    """How far an output moves with the inputs' last digits. On made-up inputs that can be far."""
    nudged = {
        key: one * np.float32(1 + 1e-5) if one.dtype == np.float32 else one for key, one in probe.items()
    }
    before, after = (original.run(original.forward, one)[name].astype(np.float64) for one in (probe, nudged))
    return energy(np.nan_to_num(after - before))


def _first_difference(
    original: Original, process: Keras2Process, layers: Sequence[Any], probe: Arrays
) -> str:
    theirs: dict[int, list[tuple[Array, Array]]] = {}

    def both(given: Tensors) -> Tensors:
        indices, arrays = process.ask("trace", [given[spec.name] for spec in original.signature.inputs])
        for index, value, mask in zip(indices, arrays[::2], arrays[1::2], strict=True):
            theirs.setdefault(index, []).append((value, mask))
        return original.forward(given)

    with recorded_calls(dict(enumerate(layers))) as calls:
        original.run(both, probe)
    for index, _, result in calls:
        for ours in filter(tf.is_tensor, keras.tree.flatten(result)):
            if ours.dtype != tf.string and theirs.get(index):
                (value, mask), own_mask = theirs[index].pop(0), get_keras_mask(ours)
                layer = f"{layers[index].name!r} ({type(layers[index]).__name__})"
                if _differs(np.asarray(ours), value):
                    return f"the first layer that computes something else is {layer}"
                if _differs(np.asarray([] if own_mask is None else own_mask), mask):
                    return f"the first layer that differs is {layer}, which hands on another mask"
    return "its layers agree, and the operations after them do not"
