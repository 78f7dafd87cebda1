"""Write a .onnx file: one static graph per length, chosen by If nodes, over one copy of the weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tf2onnx

from attn_export.formats.onnx.dialect import OnnxDialect
from attn_export.formats.onnx.entries import Entry, merge_entries
from attn_export.formats.onnx.frozen_graph import frozen
from attn_export.formats.onnx.graph import OPSET, Graph, Value, declared, serialize, simplified
from attn_export.formats.stand_ins import STAND_INS, traced_lengths, unconvertible
from attn_export.model.original import Forward
from attn_export.model.tracing import input_key, output_key, trace
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_export.streaming.graphs import forwards
from attn_runtime.bundle.signature import BATCH, Lengths, Signature, TensorSpec
from attn_runtime.errors import AttnError, first_line
from attn_runtime.streams.names import STEP

# A step of one position needs no scale for each token, which halves its nodes. A graph of its own for that
# packs the weights again, so only small models get one.
MAX_WEIGHTS_PACKED_AGAIN = 16 << 20
_FILLED_IN = (*STAND_INS, "Erfc")  # tf2onnx leaves these to us
_SAME_VALUES = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def convert(survey: Survey, plan: Plan, half_arithmetic: bool) -> bytes:
    dialect = OnnxDialect()
    passes = forwards(survey, plan, dialect)
    is_small = sum(one.kernel.size for one in plan.projections.values()) <= MAX_WEIGHTS_PACKED_AGAIN
    entries = [_entry(survey, dialect, *one, may_split=is_small and len(passes) > 1) for one in passes]
    return serialize(merge_entries(entries))


def _entry(
    survey: Survey, dialect: OnnxDialect, signature: Signature, forward: Forward, may_split: bool
) -> Entry:
    inputs, outputs = (
        [_declare(spec, signature) for spec in side] for side in (signature.inputs, signature.outputs)
    )

    def graph_at(lengths: Any) -> ir.Graph:
        converted = _run_converter(trace(forward, signature, lengths))
        unsupported = {node.op_type for node in converted.all_nodes() if not _is_known(node)}
        if unsupported:
            raise unconvertible(survey.original, unsupported, "has no ONNX operator")
        _fill_stand_ins(converted, dialect)
        _connect(converted, inputs, signature, lengths)
        return simplified(converted).graph

    branches = {lengths: graph_at(lengths) for lengths in traced_lengths(signature)}
    for_one, first = None, next(iter(branches))
    if signature.name == STEP and len(branches) > 1:
        for_one = branches.pop(first)
    elif signature.name == STEP and signature.axes[0].is_free and may_split:
        for_one = graph_at((1, *first[1:]))
    return Entry(_choose(signature, inputs, branches), inputs, outputs, for_one)


def _run_converter(function: Any) -> ir.Graph:
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            **frozen(function),
            opset=OPSET,
            custom_ops=dict.fromkeys(_FILLED_IN, "attn_export"),
        )
    except Exception as error:  # tf2onnx has no error type of its own
        raise AttnError(f"tf2onnx refused the model: {first_line(error)}.") from error
    for graph in (converted := ir.from_proto(model)).graphs():
        for node in graph:
            if node.op_type == "Reshape" and node.inputs[1].is_initializer():
                node.attributes.pop("allowzero", None)  # tf2onnx folds a shape with 0 for "the same size"
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None:  # its names for unknown sizes differ from run to run
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
            if not (value.is_graph_input() or value.is_graph_output()):
                value.type = value.shape = None
    return converted.graph


def _is_known(node: ir.Node) -> bool:
    return node.op_type in _FILLED_IN or onnx.defs.has(node.op_type, OPSET)


def _is_returned(value: Value) -> bool:
    readers = (node for node in value.consumers() if node.op_type in _SAME_VALUES)
    return value.is_graph_output() or any(_is_returned(node.outputs[0]) for node in readers)


def _fill_stand_ins(converted: ir.Graph, dialect: OnnxDialect) -> None:
    for node in list(converted.all_nodes()):
        graph = Graph(node.graph)
        if node.op_type in STAND_INS:
            number = int(node.attributes[STAND_INS[node.op_type]].value)
            result = dialect.emitters[number](graph, *node.inputs)
            if node.inputs:  # shape inference does not know onnxruntime's own operators
                result.dtype, result.shape = ir.DataType.FLOAT, ir.Shape(dialect.shapes[number])
        elif node.op_type == "Erfc":  # of exact GELU
            result = graph.node("Sub", graph.constant(np.float32(1)), graph.node("Erf", *node.inputs))
        elif node.op_type == "Sigmoid" and _is_returned(node.outputs[0]):
            # onnxruntime's is right to about 1e-7, which would turn any smaller probability into noise.
            odds = graph.node("Exp", graph.node("Neg", *node.inputs))
            result = graph.node("Reciprocal", graph.node("Add", odds, graph.constant(np.float32(1))))
        else:
            continue
        if node.outputs[0].is_graph_output():
            result, old = graph.node("Identity", result), node.outputs[0]
            result.name, result.type, result.shape = old.name, old.type, old.shape
        node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)


def _connect(converted: ir.Graph, inputs: Sequence[Value], signature: Signature, lengths: Lengths) -> None:
    """Make a converted graph read the file's inputs, and give its outputs in the signature's order."""
    graph, own = Graph(converted), {value.name: value for value in (*converted.inputs, *converted.outputs)}
    results = [own[output_key(index)] for index in range(len(signature.outputs))]
    graph.set_outputs(results, results)
    converted.inputs.clear()
    for index, (spec, given) in enumerate(zip(signature.inputs, inputs, strict=True)):
        if signature.graphs[1:] and not signature.is_free:
            # This fixes the shapes for the optimizer, and refuses any other length.
            given = graph.reshape(given, signature.shape(spec, signature.batch, lengths))
        if input_key(index) in own:
            own[input_key(index)].replace_all_uses_with(given)


def _choose(signature: Signature, inputs: Sequence[Value], branches: dict[Lengths, ir.Graph]) -> ir.Graph:
    """A graph that picks among the branches by halving, since protobuf limits how deep graphs nest."""
    graphs = sorted(branches)
    if len(graphs) == 1:
        return branches[graphs[0]]
    axis = next(index for index, sizes in enumerate(zip(*graphs, strict=True)) if len(set(sizes)) > 1)
    sizes = sorted({lengths[axis] for lengths in graphs})
    middle, graph = sizes[len(sizes) // 2], Graph()
    value, at = next(
        (value, at)
        for value, spec in zip(inputs, signature.inputs, strict=True)
        for at, name in spec.length_axes.items()
        if name == signature.axes[axis].name
    )
    shorter, longer = (
        _choose(signature, inputs, {one: branches[one] for one in graphs if (one[axis] < middle) == wanted})
        for wanted in (True, False)
    )
    is_short = graph.node("Less", graph.node("Shape", value, start=at, end=at + 1), graph.constant([middle]))
    results = graph.multiple(len(signature.outputs), "If", is_short, then_branch=shorter, else_branch=longer)
    graph.set_outputs(
        results, [declared("", spec.dtype, [None] * len(spec.shape)) for spec in signature.outputs]
    )
    return graph.graph


def _declare(spec: TensorSpec, signature: Signature) -> Value:
    static: dict[Any, int] = {
        axis.name: axis.lengths[0] for axis in signature.axes if not (axis.lengths[1:] or axis.is_free)
    }
    sizes = static | {BATCH: signature.batch}
    return declared(spec.name, spec.dtype, [sizes.get(size, size) for size in spec.shape])
