"""Make static graphs of one that was converted with its length left open. They differ only in shapes."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from attn_export.formats.tflite.graph import serialize
from attn_export.model.tracing import input_key
from attn_runtime.bundle.signature import Lengths, Signature


def fix_lengths(model: Any, signature: Signature, graphs: Sequence[Lengths]) -> None:
    (template,), (definition,) = model.subgraphs, model.signatureDefs
    # The interpreter's own kernels say what shape each result has. Nothing is run.
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=serialize(model), experimental_op_resolver_type=resolver)
    inputs = {entry.name.decode(): entry.tensorIndex for entry in definition.inputs}
    model.subgraphs, model.signatureDefs = [], []
    for number, lengths in enumerate(graphs):
        for index, spec in enumerate(signature.inputs):
            interpreter.resize_tensor_input(
                inputs[input_key(index)], signature.shape(spec, signature.batch, lengths)
            )
        interpreter.allocate_tensors()
        shapes = {one["index"]: one["shape"] for one in interpreter.get_tensor_details()}
        subgraph, named = copy.copy(template), copy.deepcopy(definition)
        subgraph.tensors, subgraph.operators = (
            list(map(copy.copy, one)) for one in (template.tensors, template.operators)
        )
        for index, tensor in enumerate(subgraph.tensors):
            tensor.shape, tensor.shapeSignature = shapes.get(index, tensor.shape), None
        named.subgraphIndex = number
        model.subgraphs.append(subgraph)
        model.signatureDefs.append(named)
