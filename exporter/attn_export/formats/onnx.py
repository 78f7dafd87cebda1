"""Write a .onnx file: one static graph per length, chosen by If nodes, over one copy of the weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import tf2onnx
from onnx import helper, numpy_helper

from attn_export.formats.onnx_dialect import OnnxDialect
from attn_export.formats.onnx_graph import OPSET, Graph, serialize, value_info
from attn_export.formats.ordering import depth_first
from attn_export.formats.stand_ins import STAND_IN, Spelling, unconvertible
from attn_export.lowering.sites import Plan, Site
from attn_export.lowering.swap import lowered
from attn_export.lowering.tracing import input_key, output_key, trace
from attn_export.original import Original
from attn_export.recipe import Recipe
from attn_runtime.errors import AttnError, first_line
from attn_runtime.manifest import BATCH, SEQ, Signature, TensorSpec


def convert(original: Original, sites: Sequence[Site], plan: Plan, recipe: Recipe) -> bytes:
    dialect, signature = OnnxDialect(), original.signature
    forward = lowered(original, sites, plan, dialect)
    main = Graph("%", {})
    branches = {}
    for length in signature.lengths:
        function = trace(forward, signature, length)
        converted = _run_converter(function)
        foreign = {node.op_type for node in _all_nodes(converted) if not _is_known(node)}
        if foreign:
            raise unconvertible(original, function, foreign, "has no ONNX operator")
        branches[length] = _static_graph(converted, signature, length, main.initializers, dialect.spellings)

    if len(branches) == 1:
        whole = branches[signature.lengths[0]]
    else:
        whole = _choose_by_length(signature, branches, main.initializers)
    main.nodes += whole.node
    for output, spec in zip(whole.output, signature.outputs, strict=True):
        main.name_as(output.name, spec.name)
    inputs, outputs = (
        [_declare(spec, signature) for spec in side] for side in (signature.inputs, signature.outputs)
    )
    return serialize(main, inputs, outputs, whole.value_info)


def _run_converter(function: Any) -> onnx.GraphProto:
    try:
        model, _ = tf2onnx.convert.from_function(
            function, function.input_signature, opset=OPSET, custom_ops={STAND_IN: "attn_export"}
        )
    except Exception as error:  # tf2onnx has no error type of its own
        raise AttnError(f"tf2onnx refused the model: {first_line(error)}.") from error
    return model.graph


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _ordered(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    def reads(node: onnx.NodeProto) -> list[str]:
        captured = {name for one in node.attribute for inner in _all_nodes(one.g) for name in inner.input}
        return [*node.input, *sorted(captured)]

    return depth_first(graph.node, [output.name for output in graph.output], reads, lambda node: node.output)


def _is_known(node: onnx.NodeProto) -> bool:
    return node.op_type in (STAND_IN, "Erfc") or onnx.defs.has(node.op_type, OPSET)


def _rebuild(
    source: onnx.GraphProto, graph: Graph, names: dict[str, str], spellings: Sequence[Spelling]
) -> None:
    """Copy a converted graph's nodes under short, repeatable names, and fill its stand-ins."""
    names.update((one.name, graph.constant(numpy_helper.to_array(one))) for one in source.initializer)
    for node in _ordered(source):
        inputs = [names[name] if name else "" for name in node.input]
        attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        for key, inner in attributes.items():
            if isinstance(inner, onnx.GraphProto):
                prefix = f"{graph.prefix}{len(graph.nodes)}{key}/"
                attributes[key] = _rebuild_body(
                    inner, Graph(prefix, graph.initializers), dict(names), spellings
                )
        if node.op_type == STAND_IN:
            outputs = [spellings[int(attributes["target_name"])](graph, *inputs)]
        elif node.op_type == "Erfc":  # exact GELU; tf2onnx leaves it in, though ONNX has no such operator
            outputs = [graph.node("Sub", graph.constant(np.float32(1)), graph.node("Erf", *inputs))]
        else:
            outputs = graph.multiple(len(node.output), node.op_type, *inputs, **attributes)
        names.update(zip(node.output, outputs, strict=True))


def _renamed(info: onnx.ValueInfoProto, name: str) -> onnx.ValueInfoProto:
    copy = helper.make_value_info(name, info.type)
    for dimension in copy.type.tensor_type.shape.dim:
        dimension.ClearField("dim_param")
    return copy


def _close(
    graph: Graph, inputs: Sequence[Any], outputs: Sequence[Any], names: dict[str, str]
) -> onnx.GraphProto:
    results = [_renamed(output, f"{graph.prefix}result_{index}") for index, output in enumerate(outputs)]
    for output, result in zip(outputs, results, strict=True):
        graph.name_as(names[output.name], result.name)
    return helper.make_graph(graph.nodes, graph.prefix, inputs, results)


def _rebuild_body(
    body: Any, graph: Graph, names: dict[str, str], spellings: Sequence[Spelling]
) -> onnx.GraphProto:
    """The body of a Loop, Scan or If."""
    names.update((one.name, f"{graph.prefix}input_{index}") for index, one in enumerate(body.input))
    _rebuild(body, graph, names, spellings)
    return _close(graph, [_renamed(one, names[one.name]) for one in body.input], body.output, names)


def _static_graph(
    converted: onnx.GraphProto,
    signature: Signature,
    length: int,
    initializers: dict[str, onnx.TensorProto],
    spellings: Sequence[Spelling],
) -> onnx.GraphProto:
    graph = Graph(f"%{length}/", initializers)
    names = {input_key(index): spec.name for index, spec in enumerate(signature.inputs)}
    if len(signature.lengths) > 1:  # fixes the shapes for the optimizer, and refuses any other length
        for key, spec in zip(names, signature.inputs, strict=True):
            names[key] = graph.reshape(spec.name, spec.sized(signature.batch, length))
    _rebuild(converted, graph, names, spellings)
    outputs = {output.name: output for output in converted.output}
    closed = _close(graph, [], [outputs[output_key(index)] for index in range(len(outputs))], names)
    # Shape inference does not know onnxruntime's own operators, so their shapes are written down.
    for node in _ordered(converted):
        if node.op_type == STAND_IN and node.input:
            shape = helper.get_node_attr_value(node, "shape")
            closed.value_info.append(value_info(names[node.output[0]], "float32", shape))
    return closed


def _choose_by_length(
    signature: Signature, branches: dict[int, onnx.GraphProto], initializers: dict[str, onnx.TensorProto]
) -> onnx.GraphProto:
    spec = next(spec for spec in signature.inputs if spec.seq_axes)
    axis = spec.seq_axes[0]
    outputs = [_declare(output, signature) for output in signature.outputs]
    chosen = branches[signature.lengths[-1]]
    for length in signature.lengths[-2::-1]:
        graph = Graph(f"%if{length}/", initializers)
        given = graph.node("Shape", spec.name, start=axis, end=axis + 1)
        matches = graph.node("Equal", given, graph.constant(np.array([length], np.int64)))
        results = graph.multiple(
            len(outputs), "If", matches, then_branch=branches[length], else_branch=chosen
        )
        infos = [_renamed(output, name) for output, name in zip(outputs, results, strict=True)]
        chosen = helper.make_graph(graph.nodes, graph.prefix, [], infos)
    return chosen


def _declare(spec: TensorSpec, signature: Signature) -> onnx.ValueInfoProto:
    sizes: dict[Any, Any] = {
        BATCH: signature.batch,
        SEQ: SEQ if signature.lengths[1:] else signature.lengths[0],
    }
    return value_info(spec.name, spec.dtype, [sizes.get(size, size) for size in spec.shape])
