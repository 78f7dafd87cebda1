"""An encoder as a whole model, or one attention layer of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from attn_export.data.dataset import Data
from attn_export.model.attention_layers import read_weights
from attn_export.model.original import Original, Tensor, Tensors, TextItem, TextReader
from attn_export.model.positions import Positions
from attn_export.options import TEXT_LENGTHS, Options
from attn_export.sources import single_layer
from attn_export.sources.hub.architecture import Encoder, TokenEmbeddings
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.modeling import heads, texts
from attn_export.sources.hub.modeling.layers import Block, Parts, norm, through
from attn_export.sources.hub.modeling.stems import MASK, Stem, stem_for
from attn_export.sources.hub.settings.sentence import pooling_of
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.names import choose_layer, stem_of
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import SEQ, Axis, Role, Signature
from attn_runtime.bundle.task import Text
from attn_runtime.errors import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer

MAX_FREE_LENGTH = 512
# sentence-transformers loads the bare encoder, whatever head the checkpoint was trained with.
_ANY_HEAD = r"(pre_classifier|classifier|qa_outputs)\."


class EncoderModel:
    def __init__(self, checkpoint: Checkpoint, encoder: Encoder, first_token_only: bool = False) -> None:
        tensors, width, last = checkpoint.tensors, encoder.width, len(encoder.blocks) - 1
        self.stem = stem_for(checkpoint, encoder)
        self.blocks = [
            Block(tensors, block, width, f"block{index}", first_token_only and index == last)
            for index, block in enumerate(encoder.blocks)
        ]
        self._final = [norm(tensors, encoder.final_norm, "final_norm", width)] if encoder.final_norm else []
        self.layers = [*self.stem.layers, *self.blocks, *self._final]

    def __call__(self, inputs: Tensors, longest: int) -> Tensor:
        return through(self._final, _hidden(self.stem, self.blocks, inputs, longest))


def _hidden(stem: Stem, blocks: Sequence[Block], inputs: Tensors, longest: int) -> Tensor:
    x, positions = stem.run(inputs), Positions(longest, inputs.get(MASK))
    for block in blocks:
        x = block(x, positions=positions)
    return x


def _text_axis(checkpoint: Checkpoint, stem: Stem, lengths: Sequence[int], usual: int | None = None) -> Axis:
    """Lengths that the user names stay static, and may pass `usual`, the checkpoint's own limit."""
    if lengths:
        checkpoint.require_positions(lengths[-1], stem.tokens)
        return Axis(SEQ, tuple(lengths), pads=True)
    limit = min(usual or stem.tokens, stem.tokens, MAX_FREE_LENGTH)
    return Axis(SEQ, (*(length for length in TEXT_LENGTHS if length < limit), limit), pads=True, is_free=True)


def whole_encoder(checkpoint: Checkpoint, encoder: Encoder, options: Options) -> Original:
    is_text, width = isinstance(encoder.embeddings, TokenEmbeddings), encoder.width
    pooling = pooling_of(checkpoint) if is_text else None
    definition = definition_of(checkpoint) if is_text else None
    head = None
    if pooling:
        head = heads.sentence_embedding(pooling, width)
    elif encoder.classifier:
        head = heads.classifier(checkpoint, encoder.classifier, width)
    model = EncoderModel(checkpoint, encoder, bool(head and head.first_token_only))
    stem = model.stem
    head = head or heads.hidden_states(SEQ if is_text else stem.tokens, width, encoder.embeds_class_token)
    checkpoint.require_all_read(
        f"{checkpoint.family.unused}|{_ANY_HEAD}" if pooling else checkpoint.family.unused
    )

    if options.lengths and not is_text:
        raise AttnError(f"--seq-len does not apply: {checkpoint.name} takes {stem.inputs[0].shape_text()}.")
    usual = pooling.max_tokens if pooling else None
    axes = (_text_axis(checkpoint, stem, options.lengths, usual),) if is_text else ()
    longest = axes[0].lengths[-1] if axes else stem.tokens
    original = Original(
        stem_of(checkpoint.name),
        checkpoint.description(len(model.blocks), width),
        Parts([*model.layers, *head.layers]),
        lambda inputs: head.run(model(inputs, longest), inputs.get(MASK)),
        Signature(stem.inputs, head.outputs, options.batch or 1, axes),
        task=replace(head.task, preprocessor=stem.preprocessor),
    )
    return _taking_text(checkpoint, original, definition) if is_text else original


def _taking_text(checkpoint: Checkpoint, original: Original, definition: str | None) -> Original:
    signature, pairs = original.signature, texts.use_of_pairs(checkpoint, original.task)
    if definition is None:
        # Nothing says where a pair's first text ends, so the caller has to.
        inputs = tuple(
            replace(spec, default=None) if spec.role is Role.SEGMENTS and pairs == "expected" else spec
            for spec in signature.inputs
        )
        note = "The checkpoint has no tokenizer.json or vocab.txt, so the bundle takes ids only."
        return replace(original, signature=replace(signature, inputs=inputs), notes=(note,))
    has_segments = any(spec.role is Role.SEGMENTS for spec in signature.inputs)
    tokenizer = Tokenizer(definition, Text(pairs=pairs), has_segments)
    settings = Text(pairs=pairs, separator=tokenizer.closing_id() if has_segments else None)
    return replace(
        original,
        task=replace(original.task, preprocessor=settings),
        tokenizer=definition,
        read_text=partial(texts.one_per_line, tokenizer, pairs, signature.lengths[-1]),
    )


def one_layer(checkpoint: Checkpoint, encoder: Encoder, options: Options, data: Data | None) -> Original:
    names = [f"block{index}" for index in range(len(encoder.blocks))]
    index = names.index(choose_layer(names, options.layer, checkpoint.name))
    takes_text = bool(data and data.is_text) and isinstance(encoder.embeddings, TokenEmbeddings)
    definition = definition_of(checkpoint) if takes_text else None
    used = range(0 if definition else index, index + 1)
    blocks = [Block(checkpoint.tensors, encoder.blocks[one], encoder.width, names[one]) for one in used]
    checkpoint.require_all_read(checkpoint.family.unused, [encoder.blocks[one].prefix for one in used])
    weights = read_weights(blocks[-1].attention)
    if not weights.scoring.is_plain:
        raise AttnError(
            f"{checkpoint.name} puts positions into its attention scores, which a single layer cannot take. "
            "Leave --layer out, to export the whole model."
        )
    original, name = (
        single_layer.from_weights(weights, options, data, TEXT_LENGTHS[-1]),
        stem_of(checkpoint.name),
    )
    original = replace(
        original, name=f"{name}-layer{index}", description=f"{name}, layer {index}: {original.description}"
    )
    if not definition:
        return original
    stem = stem_for(checkpoint, encoder)
    checkpoint.require_positions(original.signature.lengths[-1], stem.tokens)
    return replace(original, read_text=_layer_inputs(Tokenizer(definition), stem, blocks, original.signature))


def _layer_inputs(
    tokenizer: Tokenizer, stem: Stem, blocks: Sequence[Block], signature: Signature
) -> TextReader:
    """Text in, and out what the blocks before the last make of it."""
    (*before, own), length = blocks, signature.lengths[-1]
    samples = (
        partial(texts.one_per_line, tokenizer, "refused")
        if signature.mask
        else partial(texts.packed, tokenizer)
    )

    def read(lines: Iterable[TextItem], notes: list[str]) -> Iterator[Arrays]:
        for tokens in samples(length, lines, notes):
            x = _hidden(stem, before, {name: tf.constant(array) for name, array in tokens.items()}, length)
            yield {"x": np.asarray(own.attention_input(x))}

    return read
