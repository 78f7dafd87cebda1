"""The planned model, traced on one whole sequence, with its operations sorted by what they depend on."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.patches import replaced
from attn_export.model.positions import BY_OFFSET
from attn_export.model.tf_private import inner_graphs
from attn_export.model.tracing import LayerError, ancestors, input_key, record
from attn_export.quantize.plan import Plan
from attn_export.sites.dialect import Dialect
from attn_export.sites.survey import Survey
from attn_export.streaming.layers import streamable_calls
from attn_export.streaming.markers import MARK, MarkerDialect
from attn_export.streaming.values import CannotStream, LooksAhead
from attn_runtime.arrays import Array

MAKE_CAUSAL = "Make it causal (use_causal_mask=True, padding='causal', no Bidirectional) and train again"
_OF_SHAPE: dict[str, Any] = {
    "Shape": lambda shape, dtype: np.array(shape, dtype),
    "Size": lambda shape, dtype: np.array(np.prod(shape), dtype),
    "Rank": lambda shape, dtype: np.array(len(shape), dtype),
    "ZerosLike": np.zeros,
    "OnesLike": np.ones,
}


def looking_ahead(where: str, reason: str, advice: str = MAKE_CAUSAL) -> LayerError:
    return LayerError(
        f"{where} looks ahead: {reason}, and --stream needs a causal model. "
        f"{advice}, or export without --stream."
    )


def retrace(operation: Any, inputs: Sequence[Any]) -> list[Tensor]:
    """The same operation on other inputs, in the graph that is being traced."""
    tensors = [
        tf.convert_to_tensor(new, old.dtype) for new, old in zip(inputs, operation.inputs, strict=True)
    ]
    attributes = {name: value for name, value in operation.node_def.attr.items() if name[0] != "_"}
    graph = tf.compat.v1.get_default_graph()
    return list(graph.create_op(operation.type, tensors, attrs=attributes).outputs)


class FullGraph:
    """Operations are constant, `given` (they read only unstreamed inputs), or `streamed`."""

    def __init__(
        self, survey: Survey, plan: Plan, dialect: Dialect, sequences: Collection[str], results: Iterable[str]
    ) -> None:
        original, signature = survey.original, replace(survey.original.signature, batch=1)
        streamed = {input_key(index) for index, spec in enumerate(signature.inputs) if spec.name in sequences}
        self.markers = MarkerDialect(dialect, streamed)
        # The sites are replaced out here, so that the recording sees their calls too.
        with (
            replaced(streamable_calls(original.root, self.markers)),
            replaced(survey.site_calls(plan, self.markers)),
        ):
            self.recording = record(
                original.root, replace(survey, sites=()).lowered(plan, self.markers), signature
            )
        self.inputs = self.recording.inputs
        self.outputs = {name: self.recording.outputs[name] for name in results}

        sources = [one.op for one in self.inputs.values()]
        # Both are sets, in the graph's order.
        self.streamed = dict.fromkeys(one for one in sources if one.name in streamed)
        self.given = dict.fromkeys(one for one in sources if one not in self.streamed)
        needed = set(ancestors(self.outputs.values(), lambda tensor: tensor.op.type not in _OF_SHAPE))
        needed -= set(sources)
        constant = []
        for operation in self.recording.graph.get_operations():
            reads = [tensor.op for tensor in operation.inputs] if operation in needed else []
            if operation.type in _OF_SHAPE and not operation.inputs[0].shape.is_fully_defined():
                raise self.refusal(operation, CannotStream("a shape in it depends on the input's values"))
            if any(one in self.streamed for one in reads):
                self.streamed[operation] = None
            elif any(one in self.given for one in reads):
                self.given[operation] = None
            elif operation in needed or operation.type in _OF_SHAPE:
                constant.append(operation)
        read = (tensor for operation in (*self.streamed, *self.given) for tensor in operation.inputs)
        self.read = {tensor.ref() for tensor in (*read, *self.outputs.values())}
        self.constants = self._evaluated(constant)

    def refusal(self, operation: Any, error: CannotStream) -> LayerError:
        if isinstance(error, LooksAhead):
            operation = error.operation or operation
        owners, (root, *layers) = self.recording.owners, self.recording.layers
        where = f"layer {owners.get(operation, root)!r}"
        if layers and owners.get(operation, root) == root:
            before = set(ancestors(operation.inputs))
            paths = [path for one, path in owners.items() if one in before and path != root]
            where = f"the model's own code after layer {paths[-1]!r}" if paths else "the model's own code"
        if isinstance(error, LooksAhead):
            return looking_ahead(where, str(error))
        return LayerError(f"{where} cannot stream: {error}. Change it, or export without --stream.")

    def retrace(self, operation: Any, inputs: Sequence[Any], dialect: Dialect) -> list[Tensor]:
        if operation.type == MARK:
            tensors = map(tf.convert_to_tensor, inputs)
            return list(tf.nest.flatten(self.markers.mark_of(operation).run(dialect, *tensors)))
        if operation.type == "ResourceGather":  # its table is a constant here, and no longer a variable
            return [tf.gather(*inputs, batch_dims=operation.get_attr("batch_dims"))]
        if inner_graphs(operation):
            raise self.refusal(
                operation, CannotStream("it has a loop, a condition or a tf.function of its own")
            )
        return retrace(operation, inputs)

    def _evaluated(self, operations: Sequence[Any]) -> dict[Any, Array]:
        """The constants that other operations read, by `Tensor.ref()`."""
        own = set(operations)
        wanted = [one for one in self.read if one.deref().op in own]
        captured = {inner.op: outer for outer, inner in self.recording.graph.captures}

        def compute() -> list[Tensor]:
            made: dict[Any, Tensor] = {}
            for operation in operations:
                if operation in captured:
                    outputs = [captured[operation]]
                elif operation.type in _OF_SHAPE:
                    shape, dtype = operation.inputs[0].shape, operation.outputs[0].dtype.as_numpy_dtype
                    outputs = [_OF_SHAPE[operation.type](shape.as_list(), dtype)]
                elif operation.type == "ResourceGather":
                    outputs = retrace(operation, [made[one.ref()] for one in operation.inputs])
                else:
                    outputs = self.retrace(
                        operation, [made[one.ref()] for one in operation.inputs], Dialect()
                    )
                made |= {old.ref(): new for old, new in zip(operation.outputs, outputs, strict=False)}
            return [_value(made[_compact(one.deref()).ref()]) for one in wanted]

        values = tf.function(compute, autograph=False)()
        return {
            one: _expanded(one.deref(), np.asarray(value)) for one, value in zip(wanted, values, strict=True)
        }


def _compact(tensor: Tensor) -> Tensor:
    return tensor.op.inputs[0] if BY_OFFSET in tensor.op.name and tensor.op.type == "GatherV2" else tensor


def _expanded(tensor: Tensor, value: Array) -> Array:
    """A table of all pairs is a view of its values by offset, and takes no memory."""
    if _compact(tensor) is tensor:
        return value
    return np.lib.stride_tricks.sliding_window_view(value, tensor.shape[-1], -1)[..., ::-1, :]


def _value(tensor: Tensor) -> Tensor:
    is_variable = tf.is_tensor(tensor) and tensor.dtype == tf.resource
    return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=tf.float32) if is_variable else tensor
