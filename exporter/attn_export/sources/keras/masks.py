"""Find a Keras model's masks: inputs that only gate other values, and whose zeros hide positions."""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.dataflow import computed_from
from attn_export.model.original import Forward, Tensors
from attn_export.model.tracing import Recording
from attn_export.sites.costs import PRODUCTS
from attn_export.sources.keras.probes import random_probe
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Role, Signature, TensorSpec

_MULTIPLYING = {"DivNoNan", "Mul", "RealDiv", *PRODUCTS}
_SOFTMAX_LIKE = {"Max", "Softmax"}  # where a mask is added as a large penalty


def with_masks(forward: Forward, signature: Signature, recording: Recording) -> Signature:
    gates = [spec for spec in signature.inputs if _only_gates(spec, recording)]
    if not gates:
        return signature
    probe = _Probe(forward, signature, gates)
    inputs = (probe.with_role(spec) if spec in gates else spec for spec in signature.inputs)
    return replace(signature, inputs=tuple(inputs))


def _only_gates(spec: TensorSpec, recording: Recording) -> bool:
    """Whether an input reaches the outputs only as a condition, as a penalty, or by weighing another."""
    others = [tensor for name, tensor in recording.inputs.items() if name != spec.name]
    if spec.role is not Role.VALUES or not others or len(spec.shape) < 2:
        return False
    own = recording.inputs[spec.name]
    from_own, from_others = computed_from(recording, [own]), computed_from(recording, others)
    from_own_alone = from_own - from_others

    def carries(operation: Any) -> bool:
        if operation.type in _MULTIPLYING and operation in from_others:
            return from_own_alone.isdisjoint(x.op for x in operation.inputs)
        return operation.type not in _SOFTMAX_LIKE and not all(y.dtype.is_bool for y in operation.outputs)

    reached = computed_from(recording, [own], carries)
    meets_weights = any(op.type in PRODUCTS and not {x.op for x in op.inputs} <= from_own for op in reached)
    is_returned = any(y.op in reached for y in recording.outputs.values())
    return bool(own.dtype.is_bool) or not (meets_weights or is_returned)


class _Probe:
    """Runs the model on made-up inputs with every gate open, and then with one position closed."""

    def __init__(self, forward: Forward, signature: Signature, gates: list[TensorSpec]) -> None:
        @tf.function(autograph=False)
        def watched(given: Tensors) -> Any:
            outputs, operations = forward(given), tf.compat.v1.get_default_graph().get_operations()
            return list(outputs.values()), [op.outputs[0] for op in operations if op.type == "Softmax"]

        random, self._watched = np.random.default_rng(0), watched
        self._open, self._other = (
            random_probe(signature, signature.graphs[0], one, random) for one in (1, 3)
        )
        self._gates = {spec.name: np.ones_like(self._open[spec.name]) for spec in gates}
        self._open |= self._gates

    def _run(self, changes: Arrays) -> tuple[list[Array], list[Array]]:
        """The outputs, and the result of every softmax."""
        outputs, weights = self._watched(self._open | changes)
        return list(map(np.asarray, outputs)), list(map(np.asarray, weights))

    def with_role(self, spec: TensorSpec) -> TensorSpec:
        """A mask's zero takes a key out of a softmax, or makes another input there count for nothing."""
        mask = self._open[spec.name].copy()
        axis = max((at for at, size in enumerate(mask.shape) if at and size > 1), default=0)
        length = mask.shape[axis]
        hidden = (length - 1) // 2  # not the last, which a causal model hides anyway
        np.moveaxis(mask, axis, 0)[hidden] = 0
        (shown, weights), (masked, masked_weights) = self._run({}), self._run({spec.name: mask})
        # At most half of the weights may vanish: if 1 meant hidden, all but one key's would.
        if any(0 < np.mean((b == 0) & (a > 0)) <= 0.5 for a, b in zip(weights, masked_weights, strict=True)):
            return replace(spec, role=Role.MASK, default=1)

        def is_unchanged(before: list[Array], changes: Arrays) -> bool:
            pairs = (np.stack(pair) for pair in zip(before, self._run(changes)[0], strict=True))
            elsewhere = (np.delete(two, hidden, 2) if two.shape[2:3] == (length,) else two for two in pairs)
            return all(np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True) for a, b in elsewhere)

        for name, array in self._open.items():
            # Of two inputs that only weigh each other, the mask is the smaller.
            if array.shape[1:2] == (length,) and (name not in self._gates or array.size > mask.size):
                changed = {name: array.copy()}
                changed[name][:, hidden] = self._other[name][:, hidden]
                if is_unchanged(masked, changed | {spec.name: mask}) and not is_unchanged(shown, changed):
                    # If its size counts too, it may be a quantity, for which ones are no default.
                    doubled = (2 * self._open[spec.name]).astype(spec.dtype)
                    is_flag = is_unchanged(shown, {spec.name: doubled})
                    return replace(spec, role=Role.MASK, default=1 if is_flag else None)
        return spec
