"""Trace a model, and read the TensorFlow graph as nodes. No converter is involved."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.decompositions.registry import DECOMPOSITIONS, decomposed
from attn_export.integer import operations as ops
from attn_export.integer.arithmetic import Lookup, Unsupported, as_node
from attn_export.integer.graph import IntegerGraph, Node, claim
from attn_export.integer.operators import dilated_convolution, translated
from attn_export.model import scores
from attn_export.model.dataflow import SHAPES
from attn_export.model.original import Tensor, Tensors
from attn_export.model.patches import replaced
from attn_export.model.tf_private import custom_call
from attn_export.model.tracing import LayerError, Recording, ancestors, record
from attn_export.quantize.plan import Norm, Plan
from attn_export.sites.attention import AttentionSite
from attn_export.sites.dialect import Dialect, Operand
from attn_export.sites.norm import NormSite
from attn_export.sites.survey import Survey
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import Role, TensorSpec
from attn_runtime.errors import AttnError

_PROBE = np.sinh(np.linspace(-4, 4, 65, dtype=np.float32))
_POINTWISE = {
    *("Abs", "AddV2", "Cast", "Equal", "Erf", "Erfc", "Greater", "GreaterEqual", "Identity", "Less"),
    *("LessEqual", "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "Neg", "NotEqual"),
    *("Pow", "RealDiv", "SelectV2", "Square", "Sub", "Tanh"),
}
Curves = dict[Node, Array]  # a tensor as a function of single values of other nodes, at the probe's points


class _Dialect(Dialect):
    """Leaves attention and norms whole, as custom calls."""

    native = frozenset(DECOMPOSITIONS) - {"BiasAdd", "ExtractImagePatches", "Roll"}

    def __init__(self) -> None:
        self.makers: list[Callable[..., Node]] = []

    def _whole(self, kind: str, option: Any, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        self.makers.append(lambda *nodes: Node(kind, nodes, tuple(shape), option))
        return custom_call(str(len(self.makers) - 1), inputs, shape, tf.float32)

    def normalize(self, x: Tensor, norm: Norm, epsilon: float) -> Tensor:
        return self._whole("norm", (epsilon, norm.centres), [x], x.shape) * norm.gamma + norm.beta

    def _kept(self, mask: scores.Mask, queries: int, keys: int) -> list[Tensor]:
        """The masks as one, if there are any."""
        parts = [] if mask.keys is None else [mask.keys[:, None, None]]
        parts += [] if mask.pairs is None else [mask.pairs]
        parts += [tf.constant(np.tri(queries, keys)[None, None], tf.float32)] if mask.causal else []
        return [reduce(tf.multiply, parts)] if parts else []

    def sees_any_key(self, mask: scores.Mask, queries: int, keys: int) -> Tensor | None:
        return tf.reduce_max(*self._kept(mask, queries, keys), -1, keepdims=True) if mask.tensors else None

    def attend(
        self, operands: Sequence[Operand], layout: scores.HeadLayout, mask: scores.Mask, whole: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        if whole or not layout.is_plain or mask.bias is not None:
            return super().attend(operands, layout, mask, whole=True)
        query, key, value = (
            self.multiply(x, one.projection.columns(slice(*edges)))
            for one in operands
            for x in [self.condition(one.x, one.projection, one.keep)]
            for edges in pairwise(accumulate(one.widths, initial=0))
        )
        inputs = [query, key, value, *self._kept(mask, query.shape[1], key.shape[1])]
        context = self._whole("attention", layout.heads, inputs, [*query.shape[:2], value.shape[2]])
        unread = tf.zeros([1, 1, 1, 1])  # in place of the weights
        return context, unread, scores.split_heads(value, layout.heads)


def _run(operation: Any, inputs: Sequence[Any]) -> list[Array]:
    """One traced operation, on arrays."""
    is_whole = operation.type == "RealDiv" and operation.outputs[0].dtype.is_integer  # which has no kernel
    function, rest, named = getattr(tf.raw_ops, "Div" if is_whole else operation.type), iter(inputs), {}
    parameters = inspect.signature(function).parameters
    for name, argument in zip(parameters, operation.op_def.input_arg, strict=False):
        if argument.number_attr:
            named[name] = [next(rest) for _ in range(operation.get_attr(argument.number_attr))]
        else:
            named[name] = list(rest) if argument.type_list_attr else next(rest)
    attributes = {name: operation.get_attr(name) for name in operation.node_def.attr if name in parameters}
    return [np.asarray(one) for one in tf.nest.flatten(function(**attributes | named))]


def _described(kind: str) -> str:
    if kind.endswith("While") or kind.startswith("TensorList"):
        return "a loop (a recurrent layer needs unroll=True)"
    if kind.endswith("PartitionedCall"):
        return "a compiled function (as a grouped convolution does)"
    is_comparison = kind.startswith(("Equal", "Greater", "Less", "NotEqual"))
    return f"{kind} on real values (as Masking and argmax do)" if is_comparison else kind


def _is_constant(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _input(spec: TensorSpec, shape: Sequence[int]) -> tuple[Node, Node | Lookup]:
    """The node, and what the model reads."""
    limit = 2 if spec.role is Role.MASK else spec.limit
    node = Node("ids" if limit else "input", (), tuple(shape), spec.name, layer=spec.name)
    return node, Lookup(node, np.arange(limit).astype(spec.dtype)) if limit else node


class _Reader:
    """A tensor's value is an array, a Node, a Lookup, or the error to raise if an output depends on it."""

    def __init__(self, recording: Recording, dialect: _Dialect) -> None:
        self.recording, self.dialect = recording, dialect
        self.values: dict[str, Any] = {}
        self.curves: dict[str, Curves] = {}
        for outer, inner in recording.graph.captures:
            dtypes = [one.get_attr("dtype") for one in inner.consumers() if "dtype" in one.node_def.attr]
            if outer.dtype != tf.resource:
                self.values[inner.name] = np.asarray(outer)
            elif dtypes:
                self.values[inner.name] = np.asarray(
                    tf.raw_ops.ReadVariableOp(resource=outer, dtype=dtypes[0])
                )

    def read(self, operation: Any) -> None:
        path = self.recording.owners[operation]
        try:
            results = self._results(operation, [self.values[one.name] for one in operation.inputs])
        except Unsupported as problem:
            cause = str(problem) or _described(operation.type)
            is_root = path == next(iter(self.recording.layers))
            where = f"{path!r}, outside its layers," if is_root else f"layer {path!r}"
            results = [
                LayerError(
                    f"{where} cannot be integer-only: it uses {cause}, which has no integer form. "
                    "Replace it, move its work outside the model, or export with --int8."
                )
            ] * len(operation.outputs)
        if gelu := self._gelu(operation):
            results = [gelu]
        self.values |= {tensor.name: one for tensor, one in zip(operation.outputs, results, strict=False)}
        for result in results:
            if isinstance(result, Node):
                claim(result, path)

    def _results(self, operation: Any, inputs: list[Any]) -> list[Any]:
        kind, outputs = operation.type, operation.outputs
        if kind == "Const":
            return [np.asarray(tf.get_static_value(outputs[0]))]
        if kind in SHAPES and (x := operation.inputs[0]).shape.is_fully_defined():
            inputs = [np.zeros(x.shape, x.dtype.as_numpy_dtype)]
        if kind == "BatchToSpaceND":
            return [dilated_convolution(operation, self.values)]
        if kind.endswith(("While", "PartitionedCall")) or any(one.dtype == tf.variant for one in outputs):
            raise Unsupported
        if failed := [one for one in inputs if isinstance(one, LayerError)]:
            return failed[:1] * len(outputs)
        if kind in ("ReadVariableOp", "IdentityN", "Identity", "StopGradient", "EnsureShape"):
            return inputs
        if kind == "XlaCustomCall":
            return [self.dialect.makers[int(operation.get_attr("target_name"))](*map(as_node, inputs))]
        varying = [one for one in inputs if not _is_constant(one)]
        if not varying and not operation.op_def.is_stateful:
            with suppress(tf.errors.OpError):
                return list(_run(operation, inputs))
        if not all(one.shape.is_fully_defined() for one in outputs[:1]):
            raise Unsupported
        if varying and all(isinstance(one, Lookup) and one.ids is varying[0].ids for one in varying):
            ids, table = varying[0]
            if kind in _POINTWISE and all(one.size == 1 for one in inputs if _is_constant(one)):
                tables = [one.reshape(()) if _is_constant(one) else one.table for one in inputs]
                return [Lookup(ops.reshape(ids, outputs[0].shape), _run(operation, tables)[0])]
            if kind in ("ExpandDims", "Reshape", "Squeeze", "StridedSlice"):
                return [Lookup(translated(operation, [ids, *inputs[1:]])[0], table)]
        return list(translated(operation, inputs))

    def _gelu(self, operation: Any) -> Node | None:
        """GELU is spelled in many ways, so it is known by its values."""
        if operation.type not in _POINTWISE:
            return None
        known = []
        for tensor in operation.inputs:
            value, curves = self.values[tensor.name], self.curves.get(tensor.name, {})
            if _is_constant(value):
                known.append(value.reshape(()) if value.size == 1 else {})
            else:
                is_float = isinstance(value, Node) and tensor.dtype == tf.float32
                known.append({value: _PROBE} | curves if is_float else curves)
        functions = [one for one in known if isinstance(one, dict)]
        roots = [root for root in (functions or [{}])[0] if all(root in one for one in functions)]
        curves = self.curves[operation.outputs[0].name] = {
            root: _run(operation, [one[root] if isinstance(one, dict) else one for one in known])[0]
            for root in roots
        }
        for is_tanh in (False, True):
            for root, curve in curves.items():
                if operation.type == "Mul" and np.allclose(curve, tf.nn.gelu(_PROBE, is_tanh), atol=1e-4):
                    return ops.unary("gelu", root, is_tanh)
        return None


def integer_graph(survey: Survey, plan: Plan) -> IntegerGraph:
    """The longest graph of the model, with the plan's weights in its attention layers."""
    original, dialect = survey.original, _Dialect()
    for spec in original.signature.outputs:
        if spec.dtype != "float32":
            raise AttnError(
                f"output {spec.name!r} is {spec.dtype}; --integer-only expects scores or values in "
                "float32. Return those, or export with --int8."
            )
    sites = [site for site in survey.sites if isinstance(site, AttentionSite | NormSite)]

    def forward(inputs: Tensors) -> Tensors:
        with decomposed(original.root, dialect.native):
            return original.forward(inputs)

    with replaced((site.layer, partial(site.run, plan, dialect)) for site in sites):
        recording = record(original.root, forward, original.signature)
    reader, inputs = _Reader(recording, dialect), {}
    for spec in original.signature.inputs:
        tensor = recording.inputs[spec.name]
        inputs[spec.name], reader.values[tensor.name] = _input(spec, tensor.shape)
    needed = set(ancestors(recording.outputs.values()))
    for operation in recording.owners:
        if operation in needed and operation.outputs[0].name not in reader.values:
            reader.read(operation)
    outputs = {
        spec.name: reader.values[recording.outputs[spec.name].name] for spec in original.signature.outputs
    }
    for value in outputs.values():
        if isinstance(value, LayerError):
            raise value
    return IntegerGraph(inputs, {name: as_node(value) for name, value in outputs.items()})
