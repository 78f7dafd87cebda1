"""Which of a model's inputs a stream is fed. The others are given whole."""

from dataclasses import dataclass, replace

from attn_runtime.bundle.signature import BATCH, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.streams.names import NEW, STEP


@dataclass(frozen=True)
class Sequences:
    """Inputs that have the stream's positions as their second axis."""

    length: int
    inputs: tuple[TensorSpec, ...]

    @classmethod
    def along(cls, signature: Signature, spec: TensorSpec) -> Sequences:
        """This input, and those that are as long."""
        inputs = tuple(one for one in signature.inputs if one.shape[1:2] == spec.shape[1:2])
        return cls(signature.shape(spec, 1, signature.graphs[-1])[1], inputs)


def candidates(signature: Signature) -> list[Sequences]:
    """The likeliest choices. An input of one axis may be a row of features, unless it is ids or is free."""
    answered = {
        spec.shape[1] for spec in signature.outputs if spec.shape[1:] and spec.role is not Role.ATTENTION
    }

    def likelihood(spec: TensorSpec) -> tuple[bool, bool, bool]:
        is_free = isinstance(spec.shape[1], str)
        return is_free or len(spec.shape) > 2 or spec.role is Role.TOKENS, spec.shape[1] in answered, is_free

    specs = [spec for spec in signature.inputs if spec.shape[1:2] not in ((), (1,))]
    if not specs:
        given = ", ".join(spec.shape_text() for spec in signature.inputs)
        raise AttnError(
            f"--stream needs an input of [batch, positions, ...], and the model takes {given}. "
            "Export without --stream."
        )
    best = max(map(likelihood, specs))
    return list(dict.fromkeys(Sequences.along(signature, spec) for spec in specs if likelihood(spec) == best))


def in_step(spec: TensorSpec, rate: int) -> TensorSpec:
    """A sequence as a step has it, with `rate` positions in each hop."""
    rows = (NEW, rate) if rate > 1 else (NEW,)
    return replace(spec, name=f"{STEP}/{spec.name}", shape=(BATCH, *rows, *spec.shape[2:]))
