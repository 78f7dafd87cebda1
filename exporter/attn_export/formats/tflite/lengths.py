"""Make static graphs of one that was converted with its length left open. They differ only in shapes."""

import copy
from collections.abc import Sequence
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from attn_export.formats.tflite.graph import serialize
from attn_export.model.tracing import input_key
from attn_runtime.bundle.signature import Lengths, Signature


def fix_lengths(model: Any, signature: Signature, traced: Sequence[Any], graphs: Sequence[Lengths]) -> None:
    """`traced` has the lengths of the model's graphs, with None where they are open."""
    templates, definitions = model.subgraphs, model.signatureDefs
    fixed: dict[Lengths, Any] = {}
    for own, definition in zip(traced, definitions, strict=True):
        template, alone = templates[definition.subgraphIndex], copy.copy(model)
        # Serializing renumbers the parts that it is given.
        alone.subgraphs, alone.signatureDefs, alone.metadata = [_copied(template)], [], None
        # The interpreter's own kernels say what shape each result has. Nothing is run.
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=serialize(alone), experimental_op_resolver_type=resolver)
        inputs = {entry.name.decode(): entry.tensorIndex for entry in definition.inputs}
        for lengths in graphs:
            if all(size in (None, length) for size, length in zip(own, lengths, strict=True)):
                for index, spec in enumerate(signature.inputs):
                    shape = signature.shape(spec, signature.batch, lengths)
                    interpreter.resize_tensor_input(inputs[input_key(index)], shape)
                fixed[lengths] = _with_shapes(template, interpreter), copy.deepcopy(definition)
    model.subgraphs, model.signatureDefs = map(list, zip(*map(fixed.get, graphs), strict=True))
    for number, definition in enumerate(model.signatureDefs):
        definition.subgraphIndex = number


def _copied(template: Any) -> Any:
    subgraph = copy.copy(template)
    subgraph.tensors, subgraph.operators = (
        list(map(copy.copy, one)) for one in (template.tensors, template.operators)
    )
    return subgraph


def _with_shapes(template: Any, interpreter: Any) -> Any:
    interpreter.allocate_tensors()
    shapes = {one["index"]: one["shape"] for one in interpreter.get_tensor_details()}
    subgraph = _copied(template)
    for index, tensor in enumerate(subgraph.tensors):
        tensor.shape, tensor.shapeSignature = shapes.get(index, tensor.shape), None
    return subgraph
