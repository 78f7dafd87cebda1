"""Find one attention layer among a file's tensors, in any of the layouts that people save."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from attn_export.model.attention import SUBLAYERS
from attn_export.options import Options, require_divisible
from attn_export.quantize.weights import Attention, Linear
from attn_export.sources.names import OWN_CODE, choose_layer
from attn_export.sources.tensor_files import TensorFile, open_tensors
from attn_runtime.errors import AttnError

Read = tuple[list[Linear], int | None]  # Q, K, V and output projections; the head count if the file has it


@dataclass(frozen=True)
class Layout:
    title: str
    names: tuple[str, ...]  # every tensor that the layer may have, below its prefix
    markers: tuple[str, ...]  # all of these together identify it
    read: Callable[[TensorFile, str], Read]
    keras_class: str | None = None  # what Keras calls the class in a .weights.h5 file


def _read_keras(kernel: str, bias: str, file: TensorFile, prefix: str) -> Read:
    linears: list[Linear] = []
    for name in SUBLAYERS:
        width = linears[0].outputs if linears else None
        features = width if name == "dense" else linears[0].inputs if linears else None
        matrix = file.get(f"{prefix}{name}/{kernel}", features, width)
        linears.append(Linear(matrix, file.get(f"{prefix}{name}/{bias}", matrix.shape[1])))
    return linears, None


_STOCK = ("query_dense", "key_dense", "value_dense", "output_dense")
_AS_IN_KERAS_2 = rf"(?<![^/])_(?=(?:{'|'.join(_STOCK)})/vars/)"  # it put an underscore before these names


def _read_stock(file: TensorFile, prefix: str) -> Read:
    features, heads, depth = file.get(f"{prefix}query_dense/vars/0", None, None, None).shape
    value_depth = file.get(f"{prefix}value_dense/vars/0", features, heads, None).shape[2]
    # `output_shape` may have many axes.
    outputs = file.get(f"{prefix}output_dense/vars/0").shape[2:] or (None,)
    shapes = [(features, heads, depth)] * 2 + [(features, heads, value_depth), (heads, value_depth, *outputs)]
    linears = []
    for name, shape in zip(_STOCK, shapes, strict=True):
        axes, bias = 2 if name == "output_dense" else 1, f"{prefix}{name}/vars/1"
        kernel = file.get(f"{prefix}{name}/vars/0", *shape)
        linears.append(
            Linear.of(kernel, file.get(bias, *kernel.shape[axes:]) if bias in file else None, axes)
        )
    return linears, heads


def _read_packed(file: TensorFile, prefix: str) -> Read:
    output = file.torch_linear(f"{prefix}out_proj")
    width = output.inputs
    kernels = np.split(file.get(f"{prefix}in_proj_weight", 3 * width, None), 3)
    has_bias = f"{prefix}in_proj_bias" in file or f"{prefix}out_proj.bias" in file
    biases = np.split(file.get(f"{prefix}in_proj_bias", 3 * width) if has_bias else np.zeros(3 * width), 3)
    return [*(Linear.of(kernel.T, bias) for kernel, bias in zip(kernels, biases, strict=True)), output], None


def _read_separate(parts: tuple[str, ...], file: TensorFile, prefix: str) -> Read:
    query = file.torch_linear(prefix + parts[0])
    key = file.torch_linear(prefix + parts[1], query.inputs, query.outputs)
    value = file.torch_linear(prefix + parts[2], query.inputs)
    return [query, key, value, file.torch_linear(prefix + parts[3], value.outputs)], None


def _keras_layout(kernel: str, bias: str, keras_class: str | None = None) -> Layout:
    names = tuple(f"{part}/{leaf}" for part in SUBLAYERS for leaf in (kernel, bias))
    return Layout("SelfAttention", names, names[:1], partial(_read_keras, kernel, bias), keras_class)


def _separate_layout(*parts: str) -> Layout:
    names = tuple(f"{part}.{leaf}" for part in parts for leaf in ("weight", "bias"))
    return Layout(f"PyTorch {', '.join(parts)}", names, (names[0], names[6]), partial(_read_separate, parts))


SAVED_BY_KERAS = _keras_layout("vars/0", "vars/1", "self_attention")
_LAYOUTS = (
    _keras_layout("kernel", "bias"),
    SAVED_BY_KERAS,
    Layout(
        "MultiHeadAttention",
        tuple(f"{part}/vars/{index}" for part in _STOCK for index in (0, 1)),
        ("query_dense/vars/0",),
        _read_stock,
        "multi_head_attention",
    ),
    Layout(
        "PyTorch nn.MultiheadAttention",
        ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"),
        ("in_proj_weight",),
        _read_packed,
    ),
    _separate_layout("q_proj", "k_proj", "v_proj", "o_proj"),
    _separate_layout("q_proj", "k_proj", "v_proj", "out_proj"),
    _separate_layout("q_lin", "k_lin", "v_lin", "out_lin"),
    _separate_layout("q", "k", "v", "o"),
    _separate_layout("wq", "wk", "wv", "wo"),
    _separate_layout(*SUBLAYERS),
    _separate_layout("query", "key", "value", "out"),
    _separate_layout("self.query", "self.key", "self.value", "output.dense"),
    _separate_layout("attention.query", "attention.key", "attention.value", "output.dense"),
)
_AFTER_ATTENTION = "output.LayerNorm."  # BERT files keep the block's norm under the attention's prefix


def _candidates(file: TensorFile) -> dict[str, tuple[str, Layout]]:
    """Layer name -> its prefix and layout, in the order of the numbers in the names."""
    found = {}
    for layout in _LAYOUTS:
        for name in file.names:
            prefix = name.removesuffix(layout.markers[0])
            if prefix != name and prefix[-1:] in "./" and all(prefix + one in file for one in layout.markers):
                found[prefix[:-1] or "attention"] = prefix, layout
    return dict(sorted(found.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(6), item[0])))


def read_attention(path: Path, options: Options) -> tuple[Attention, tuple[str, ...]]:
    """The weights, and a note that says how they were read."""
    with open_tensors(path) as file:
        file = file.renamed(partial(re.sub, _AS_IN_KERAS_2, ""))
        candidates = _candidates(file)
        if not candidates:
            raise AttnError(
                f"{path} holds no attention weights in a known layout; it has "
                f"{', '.join(file.names[:8]) or 'none'}. "
                "Expected wq/kernel, wq/bias ... dense/bias, or PyTorch's in_proj_weight or q_proj.weight ..."
            )
        name = choose_layer(list(candidates), options.layer, str(path))
        prefix, layout = candidates[name]
        linears, stored_heads = layout.read(file, prefix)
        _require_nothing_else(file, name, prefix, layout)
    heads = stored_heads or options.heads
    if heads is None:
        raise AttnError(
            f"{path} does not record the number of heads, and weights do not show it. Give --heads N."
        )
    for linear in linears[:3]:
        require_divisible(linear.outputs, heads)
    note = f"Read {name!r} as {layout.title}. A weights file holds no code, so standard attention is assumed."
    return Attention(heads, *linears), (note,)


def _require_nothing_else(file: TensorFile, name: str, prefix: str, layout: Layout) -> None:
    below = [tensor.removeprefix(prefix) for tensor in file.names if tensor.startswith(prefix)]
    extras = [
        one
        for one in below
        if one not in layout.names and not one.startswith((_AFTER_ATTENTION, "optimizer/"))
    ]
    if extras:
        raise AttnError(
            f"layer {name!r} in {file.label} also has {', '.join(extras[:4])}, "
            "which standard attention does not "
            f"use. Remove what is not part of the layer, or {OWN_CODE}."
        )
    # Keras names the members of a model's list of layers after their classes.
    listed = re.search(r"(?:^|/)layers/(\w+?)(?:_\d+)?/$", prefix)
    if listed and layout.keras_class not in (None, listed[1]):
        raise AttnError(
            f"{file.label} holds a layer of class {listed[1]!r}, whose code is not in the file; "
            f"expected {layout.title}. Instead, {OWN_CODE}."
        )
