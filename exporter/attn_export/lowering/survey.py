"""Trace the original once, to learn which layers are sites and how they are called."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.lowering import attention_layers
from attn_export.lowering.sites import AttentionSite, ConvolutionSite, DenseSite, NormSite, Site, TableSite
from attn_export.lowering.swap import replaced, walk
from attn_export.lowering.tracing import input_key, trace
from attn_export.options import MAX_SCORE_BYTES
from attn_export.original import Original, Tensor
from attn_runtime import device
from attn_runtime.errors import AttnError
from attn_runtime.manifest import Signature

MIN_WEIGHTS = 8192  # below this, int8 saves neither time nor room worth its error
BATCH_BYTES, MAX_ROWS = 16 << 20, 32  # for the largest tensor, while calibrating
LIVE_TENSORS = 6  # tensors of that size that exist at once
_LAYERS = keras.layers
_PLAIN_KINDS = (
    _LAYERS.Dense,
    _LAYERS.EinsumDense,
    _LAYERS.Embedding,
    _LAYERS.Conv1D,
    _LAYERS.Conv2D,
    _LAYERS.LayerNormalization,
)
_VALUE_PRESERVING_OPS = {"Cast", "ExpandDims", "Identity", "Reshape", "Squeeze"}


@dataclass(frozen=True)
class _Use:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def first_input(self) -> Tensor:
        return (*self.args, *self.kwargs.values())[0]


def survey(original: Original) -> tuple[Original, list[Site]]:
    """The original, now with its id ranges and a number of rows that fits in memory, and its sites."""
    layers = walk(original.root)
    _refuse_unusable(layers)
    watched = {
        path: layer
        for path, layer in layers.items()
        if attention_layers.is_attention(layer) or isinstance(layer, _PLAIN_KINDS)
    }
    uses: dict[str, list[_Use]] = defaultdict(list)

    def record(path: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if isinstance(result, tuple | list) and len(result) == 2:
            result = (result[0], tf.identity(result[1]))  # its consumers show whether the weights are read
        uses[path].append(_Use(args, kwargs, result))
        return result

    with replaced([(layer, partial(record, path, layer.call)) for path, layer in watched.items()]):
        traced = trace(original.forward, original.signature, original.signature.lengths[-1])
    graph = traced.get_concrete_function().graph
    rows = _rows_at_once(original, graph)

    sites: list[Site] = []
    taken: set[int] = set()
    for path, layer in watched.items():
        used = uses.get(path, [])
        if id(layer) in taken or not used or not all(_is_static(use.first_input) for use in used):
            continue
        if attention_layers.is_attention(layer):
            site = _attention_site(path, layer, used, graph)
        else:
            site = _plain_site(path, layer, used[0].first_input)
        if site:
            sites.append(site)
            taken.update(map(id, walk(layer).values()))
    tables = [(layer, use) for path, layer in watched.items() for use in uses.get(path, [])]
    return replace(original, signature=_with_limits(original.signature, tables), rows_at_once=rows), sites


def _rows_at_once(original: Original, graph: Any) -> int:
    batch = original.signature.batch
    shapes = [output.shape for operation in graph.get_operations() for output in operation.outputs]
    batched = [shape for shape in shapes if shape.is_fully_defined() and shape[:1] == [batch]]
    largest = 4 * max(shape.num_elements() for shape in batched)
    available = device.available_memory()
    if largest > MAX_SCORE_BYTES or LIVE_TENSORS * largest > available:
        raise AttnError(
            f"one tensor of the model takes {largest >> 20} MiB of memory. "
            f"The limit is {MAX_SCORE_BYTES >> 20} MiB, "
            f"or 1/{LIVE_TENSORS} of the {available >> 20} MiB that are free. "
            "Use a smaller --seq-len or --batch."
        )
    return int(np.clip(BATCH_BYTES * batch // largest, 1, MAX_ROWS)) if original.any_batch else batch


def _refuse_unusable(layers: dict[str, Any]) -> None:
    for path, layer in reversed(layers.items()):  # innermost first, to name the layer at fault
        is_narrow = layer.compute_dtype != "float32" or getattr(layer, "quantization_mode", None)
        if is_narrow and layer.weights:
            raise AttnError(
                f"layer {path!r} has the dtype policy {layer.dtype_policy.name}; expected float32. "
                "Build the model in float32 and load the same weights into it."
            )
        for variable in layer._trainable_variables + layer._non_trainable_variables:
            if variable.dtype == "float32" and not np.isfinite(variable.numpy()).all():
                raise AttnError(
                    f"{path}/{variable.name} holds NaN or infinity. Use a checkpoint from before that."
                )


def _is_static(tensor: Any) -> bool:
    return tf.is_tensor(tensor) and tensor.shape.is_fully_defined()


def _attention_site(path: str, layer: Any, uses: list[_Use], graph: Any) -> Site | None:
    bind = attention_layers.binder(layer, uses[0].first_input.shape[1])
    if bind is None:
        return None
    read = [isinstance(use.result, tuple) and bool(use.result[1].consumers()) for use in uses]
    with graph.as_default():
        calls = [bind(*use.args, **use.kwargs) for use in uses]
    inputs = [call.inputs for call in calls if call]
    if len(inputs) < len(calls):
        return None
    # Neighbours among q, k and v share one projection if every call gives them the same tensor.
    runs = groupby("qkv", key=lambda letter: [id(tensors[letter]) for tensors in inputs])
    groups = tuple("".join(letters) for _, letters in runs)
    return AttentionSite(path, layer, attention_layers.read_weights(layer), bind, groups, any(read))


def _plain_site(path: str, layer: Any, x: Tensor) -> Site | None:
    kind = next(kind for kind in _PLAIN_KINDS if isinstance(layer, kind))
    if type(layer).call is not kind.call:
        return None
    if kind is _LAYERS.LayerNormalization:
        return (
            NormSite(path, layer, x.shape[-1])
            if layer.axis == [len(x.shape) - 1] and not layer.rms_scaling
            else None
        )
    if max(math.prod(weight.shape) for weight in layer.weights) < MIN_WEIGHTS:
        return None
    if kind is _LAYERS.Dense:
        return DenseSite(path, layer)
    if kind is _LAYERS.Embedding:
        return TableSite(path, layer)
    if kind is _LAYERS.EinsumDense:
        axes = _summed_axes(layer)
        return DenseSite(path, layer, axes) if axes else None
    ordinary = layer.groups == 1 and layer.data_format == "channels_last" and layer.padding != "causal"
    return (
        ConvolutionSite(path, layer)
        if ordinary and type(layer).convolution_op is kind.convolution_op
        else None
    )


def _summed_axes(layer: Any) -> int:
    """How many trailing input axes an EinsumDense sums over; 0 if it is no plain matrix product."""
    match = re.fullmatch(r"((?:\.\.\.)?\w*?)(\w+),\2(\w+)->\1\3", layer.equation.replace(" ", ""))
    return len(match[2]) if match and set(layer.bias_axes or "") <= set(match[3]) else 0


def _with_limits(signature: Signature, uses: list[tuple[Any, _Use]]) -> Signature:
    limits: dict[str, int] = {}
    for layer, use in uses:
        if isinstance(layer, _LAYERS.Embedding) and tf.is_symbolic_tensor(use.first_input):
            operation = use.first_input.op
            while operation.type in _VALUE_PRESERVING_OPS:
                operation = operation.inputs[0].op
            limits[operation.name] = min(layer.input_dim, limits.get(operation.name, layer.input_dim))
    inputs = (
        replace(spec, limit=limits.get(input_key(index), spec.limit))
        for index, spec in enumerate(signature.inputs)
    )
    return replace(signature, inputs=tuple(inputs))
