"""Write a .tflite file: one signature per length, over one copy of the weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from attn_export.formats.stand_ins import STAND_INS, Emitter, traced_lengths, unconvertible
from attn_export.formats.tflite.aliases import copy_shared_inputs
from attn_export.formats.tflite.broadcasts import narrow_broadcasts
from attn_export.formats.tflite.dialect import HalfDialect, TFLiteDialect
from attn_export.formats.tflite.graph import Graph, append, serialize
from attn_export.formats.tflite.lengths import fix_lengths
from attn_export.formats.topological_sort import depth_first
from attn_export.model.original import Forward
from attn_export.model.patches import overridden
from attn_export.model.tf_private import name_override
from attn_export.model.tracing import input_key, output_key, trace
from attn_export.quantize.plan import Plan
from attn_export.sites.survey import Survey
from attn_export.streaming.graphs import forwards
from attn_runtime.bundle.signature import Lengths, Signature
from attn_runtime.errors import AttnError, first_line


def convert(survey: Survey, plan: Plan, half_arithmetic: bool) -> bytes:
    dialect = HalfDialect() if half_arithmetic else TFLiteDialect()
    model, *others = (_entry(survey, dialect, *entry) for entry in forwards(survey, plan, dialect))
    for other in others:
        append(model, other)
    model.metadata = _allow_half_arithmetic(model) if half_arithmetic else None
    return serialize(model)


def _entry(survey: Survey, dialect: TFLiteDialect, signature: Signature, forward: Forward) -> Any:
    """A model with the graphs of one entry point."""
    # The converter orders graphs by name. The longest goes first, where bare interpreters look.
    graphs = signature.graphs[::-1]
    traced = traced_lengths(signature)[::-1]
    functions = [trace(forward, signature, one, f"graph_{index:03}") for index, one in enumerate(traced)]
    model = schema.ModelT.InitFromPackedBuf(_run_converter(functions))

    unsupported = {code.customCode.decode() for code in model.operatorCodes if code.customCode} - set(
        STAND_INS
    )
    if unsupported:
        raise unconvertible(survey.original, unsupported, "needs a Flex operator that a Pi's runtimes lack")
    for subgraph in model.subgraphs:
        _fill_stand_ins(Graph(model, subgraph), dialect.emitters)
        narrow_broadcasts(Graph(model, subgraph))
        _reorder(subgraph)
        copy_shared_inputs(Graph(model, subgraph))
    if signature.is_free:
        fix_lengths(model, signature, traced, graphs)
    for definition, lengths in zip(model.signatureDefs, graphs, strict=True):
        _restore_names(definition, model.subgraphs[definition.subgraphIndex], signature, lengths)
    return model


def _allow_half_arithmetic(model: Any) -> list[Any]:
    """The metadata that lets XNNPACK compute in fp16 on cores that can. Others ignore it."""
    model.buffers.append(schema.BufferT(np.frombuffer(b"fp16accfp16", np.uint8)))
    return [schema.MetadataT("reduced_precision_support", len(model.buffers) - 1)]


def _run_converter(functions: list[Any]) -> bytes:
    concrete = [function.get_concrete_function() for function in functions]
    holder = tf.Module()  # without one that tracks the variables, no signatures are written
    holder.captured = [variable for function in concrete for variable in function.variables]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(concrete, holder)
    converter.allow_custom_ops = True
    # None are written either if a variable's name starts with an underscore, as in a class called _Block.
    plain_names = [(variable, name_override("weights")) for variable in holder.captured]
    try:
        with overridden(plain_names):
            return converter.convert()
    except Exception as error:  # the converter raises plain Exception subclasses of its own
        raise AttnError(f"the TFLite converter refused the model: {first_line(error)}.") from error


def _fill_stand_ins(graph: Graph, emitters: Sequence[Emitter]) -> None:
    subgraph = graph.subgraph
    operators, subgraph.operators = subgraph.operators or [], []
    for tensor in subgraph.tensors:
        tensor.name = None  # they hold counters that differ from run to run, and take room
    for operator in operators:
        custom = graph.model.operatorCodes[operator.opcodeIndex].customCode
        if not custom:
            subgraph.operators.append(operator)
            continue
        emit = emitters[int(flexbuffers.Loads(bytes(operator.customOptions))[STAND_INS[custom.decode()]])]
        result = emit(graph, *([] if operator.inputs is None else map(int, operator.inputs)))
        # An emitter makes its result last. Move it into the slot that its readers already name.
        slot = int(operator.outputs[0])
        subgraph.tensors[slot] = subgraph.tensors.pop()
        if subgraph.operators and result in subgraph.operators[-1].outputs:
            subgraph.operators[-1].outputs = [slot]


def _reorder(subgraph: Any) -> None:
    ordered = depth_first(
        subgraph.operators, subgraph.outputs, lambda one: one.inputs, lambda one: one.outputs
    )
    if len(ordered) == len(subgraph.operators):  # else some are there for their effect on variables
        subgraph.operators = ordered


def _restore_names(definition: Any, subgraph: Any, signature: Signature, lengths: Lengths) -> None:
    definition.signatureKey = subgraph.name = signature.graph_name(lengths)
    for side, specs, key in (
        ("inputs", signature.inputs, input_key),
        ("outputs", signature.outputs, output_key),
    ):
        entries = {entry.name.decode(): entry for entry in getattr(definition, side)}
        ordered = [entries[key(index)] for index in range(len(specs))]
        for entry, spec in zip(ordered, specs, strict=True):
            entry.name = subgraph.tensors[entry.tensorIndex].name = spec.name
        setattr(definition, side, ordered)
        setattr(subgraph, side, [entry.tensorIndex for entry in ordered])
