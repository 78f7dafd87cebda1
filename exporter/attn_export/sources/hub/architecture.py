"""The parts in which a family describes its model. They hold sizes and tensor names, and no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from attn_export.quantize.weights import Span
from attn_runtime.arrays import Array
from attn_runtime.bundle.task import Images


@dataclass(frozen=True)
class Dense:
    """NAME.weight and, if `bias` allows one and it is stored, NAME.bias."""

    name: str
    bias: bool = True
    activation: str | None = None
    is_transposed: bool = False  # stored as [in, out]


def denses(*names: str, bias: bool = True, is_transposed: bool = False) -> tuple[Dense, ...]:
    return tuple(Dense(name, bias, None, is_transposed) for name in names)


@dataclass(frozen=True)
class LayerNorm:
    name: str
    epsilon: float
    bias: bool = True


@dataclass(frozen=True)
class RMSNorm:
    name: str
    epsilon: float
    offset: float = 0  # the gain is the stored weight plus this


Norm = LayerNorm | RMSNorm


@dataclass(frozen=True)
class Attention:
    projections: Sequence[Dense]  # Q, K and V, or one for all three; then the output's
    heads: int
    depth: int
    key_heads: int | None = None
    window: Span | None = None
    frequencies: Array | None = None  # of rotary positions
    norms: tuple[RMSNorm, RMSNorm] | None = None  # on each head of Q and of K
    scale: float | None = None  # of the scores, after those norms; by default 1 / sqrt(depth)
    # A learned score bias: the full name of a [buckets, heads] tensor, and the bucket of each offset.
    bias: tuple[str, Array] | None = None
    is_cross: bool = False  # K and V come from the encoder


@dataclass(frozen=True)
class MLP:
    projections: Sequence[Dense]  # up, or the gate and up; then down
    activation: str
    is_gated: bool = False
    inner: int | None = None  # the config's width, for estimates; the tensors decide


@dataclass(frozen=True)
class Residual:
    """x + branch(x), with norms where the family has them."""

    branch: Attention | MLP
    input_norm: Norm | None = None
    output_norm: Norm | None = None  # before the sum
    sum_norm: Norm | None = None
    scale: str | None = None  # the tensor of a LayerScale


@dataclass(frozen=True)
class Block:
    prefix: str  # of its tensors' names
    residuals: Sequence[Residual]


def alike(prefix: str, count: int, *residuals: Residual) -> list[Block]:
    """Blocks that differ only in their number."""
    return [Block(f"{prefix}.{index}.", residuals) for index in range(count)]


@dataclass(frozen=True)
class TokenEmbeddings:
    words: str
    norm: Norm
    positions: str | int  # the tensor of learned ones, or how many there may be if attention knows them
    segments: str | None = None
    padding_id: int | None = None  # this token has the position of its id, and the others count on from it


@dataclass(frozen=True)
class PatchEmbeddings:
    projection: str
    class_token: str
    positions: str
    images: Images
    size: tuple[int, int]  # in pixels
    patch: tuple[int, int]
    resize: Callable[[Array], Array] | None = None  # fits the stored positions, [tokens, width], to the grid

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches. Pixels past the last whole patch are not read."""
        return self.size[0] // self.patch[0], self.size[1] // self.patch[1]


@dataclass(frozen=True)
class AudioEmbeddings:
    convolutions: tuple[str, str]  # of three taps, with strides of 1 and 2
    positions: str
    bins: int
    tokens: int


@dataclass(frozen=True)
class Classifier:
    layers: Sequence[Dense | Norm]
    pooling: str | None = "cls"  # or "mean", or "cls_and_mean"; None gives logits for each token
    finds_spans: bool = False  # the two logits are for an answer's start and end


@dataclass(frozen=True)
class Encoder:
    width: int
    embeddings: TokenEmbeddings | PatchEmbeddings | AudioEmbeddings
    blocks: Sequence[Block]
    final_norm: Norm | None = None
    classifier: Classifier | None = None  # without one, the outputs are the hidden states
    embeds_class_token: bool = False  # and the first of them as an embedding


@dataclass(frozen=True)
class Decoder:
    width: int
    context: int  # the most positions
    words: str
    blocks: Sequence[Block]
    final_norm: Norm
    is_tied: bool  # the table of words also makes the logits
    head: str = "lm_head.weight"
    positions: str | None = None  # the tensor of learned ones
    word_scale: float = 1
    logit_cap: float | None = None


@dataclass(frozen=True)
class EncoderDecoder:
    encoder: Encoder
    decoder: Callable[[], Decoder] = field(repr=False)  # on demand, as the encoder can be exported alone


Architecture = Encoder | Decoder | EncoderDecoder
