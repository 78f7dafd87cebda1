"""Assemble a checkpoint's family into a whole model, or take one attention layer from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from attn_export.data.dataset import Data
from attn_export.model.original import Original, Tensor, Tensors, TextItem, TextReader
from attn_export.options import TEXT_LENGTHS, Options
from attn_export.sources import single_layer
from attn_export.sources.hub import text
from attn_export.sources.hub.blocks import Block, Family, Masking, Parts, Stem, activation, norm
from attn_export.sources.hub.checkpoint import Checkpoint, opened
from attn_export.sources.hub.decoders.opening import DECODERS, whole_decoder
from attn_export.sources.hub.families import bert, dinov2, distilbert, mpnet, roberta, vit, whisper
from attn_export.sources.hub.settings.config import require_class, require_known_options
from attn_export.sources.hub.settings.sentence import pooling_of
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.hub.speech.opening import whole_whisper
from attn_export.sources.hub.stems import MASK
from attn_export.sources.lengths import text_axis
from attn_export.sources.names import choose_layer, stem_of
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Axis, Role, Signature
from attn_runtime.bundle.task import Text
from attn_runtime.errors import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer

TEXT_FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "bert": bert.describe,
    "distilbert": distilbert.describe,
    "mpnet": mpnet.describe,
    "roberta": roberta.describe,
    "xlm-roberta": partial(roberta.describe, class_prefix="XLMRoberta"),
}
FAMILIES = TEXT_FAMILIES | {"dinov2": dinov2.describe, "vit": vit.describe, "whisper": whisper.describe}


def open_checkpoint(name: str, options: Options, data: Data | None) -> Original:
    with opened(name) as checkpoint:
        kind, known = checkpoint.config.get("model_type"), [*FAMILIES, *DECODERS]
        if not isinstance(kind, str) or kind not in known:
            raise checkpoint.unsupported(f"the model type {kind!r}", f"{', '.join(known)} are")
        if kind in DECODERS:
            return whole_decoder(checkpoint, options)
        require_known_options(checkpoint)
        family = FAMILIES[kind](checkpoint)
        activation(checkpoint, family.stack.activation)
        if options.layer is None:
            whole = whole_whisper(checkpoint, family, options) if kind == "whisper" else None
            return whole or _whole(checkpoint, family, options)
        return _one_layer(checkpoint, family, options, data)


def _through(stem: Stem, masking: Masking, blocks: Sequence[Block], inputs: Tensors) -> Tensor:
    x = stem.run(inputs)
    keep = masking(tf.cast(inputs[MASK], tf.float32)) if MASK in inputs else None
    for block in blocks:
        x = block(x, keep)
    return x


def _axes(checkpoint: Checkpoint, stem: Stem, options: Options, usual: int | None = None) -> tuple[Axis, ...]:
    """`usual` is the checkpoint's own limit, which --seq-len may pass."""
    wanted = options.lengths
    if not stem.max_length:
        if wanted:
            raise AttnError(
                f"--seq-len does not apply: {checkpoint.name} takes {stem.inputs[0].shape_text()}."
            )
        return ()
    if wanted and wanted[-1] > stem.max_length:
        raise AttnError(f"--seq-len is {wanted[-1]}; {checkpoint.name} has only {stem.max_length} positions.")
    return (text_axis(options, min(usual, stem.max_length) if usual and not wanted else stem.max_length),)


def _whole(checkpoint: Checkpoint, family: Family, options: Options) -> Original:
    options.require_whole_model()
    is_text = checkpoint.config["model_type"] in TEXT_FAMILIES
    pooling = pooling_of(checkpoint) if is_text else None
    if not pooling:
        require_class(checkpoint, family.class_prefix, family.heads)
    definition = definition_of(checkpoint) if is_text else None

    stack, stem, head, masking = family.stack, family.stem(), family.head(), family.masking()
    axes = _axes(checkpoint, stem, options, pooling.max_tokens if pooling else None)
    blocks = [
        Block(checkpoint, stack, index, head.first_token_only and index == stack.count - 1)
        for index in range(stack.count)
    ]
    final = [norm(checkpoint, family.final_norm, "final_norm", stack)] if family.final_norm else []
    checkpoint.require_all_read()

    def forward(inputs: Tensors) -> Tensors:
        x = _through(stem, masking, blocks, inputs)
        return head.run(final[0](x) if final else x, inputs.get(MASK))

    original = Original(
        stem_of(checkpoint.name),
        f"{stem_of(checkpoint.name)}: {checkpoint.config['model_type']}, {stack.count} blocks, "
        f"width {stack.width}",
        Parts([*stem.layers, *blocks, *final, *head.layers]),
        forward,
        Signature(stem.inputs, head.outputs, options.batch or 1, axes),
        task=replace(head.task, preprocessor=stem.preprocessor),
    )
    return _taking_text(checkpoint, original, definition) if is_text else original


def _taking_text(checkpoint: Checkpoint, original: Original, definition: str | None) -> Original:
    signature, pairs = original.signature, text.use_of_pairs(checkpoint, original.task)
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
        read_text=partial(text.one_per_line, tokenizer, pairs, signature.lengths[-1]),
    )


def _one_layer(checkpoint: Checkpoint, family: Family, options: Options, data: Data | None) -> Original:
    stack, name = family.stack, stem_of(checkpoint.name)
    if stack.own_attention:
        raise AttnError(
            f"{checkpoint.name} adds position scores to its attention, which a single layer cannot take. "
            "Leave --layer out, to export the whole model."
        )
    names = [f"block{index}" for index in range(stack.count)]
    index = names.index(choose_layer(names, options.layer, checkpoint.name))
    takes_text = bool(data and data.is_text) and checkpoint.config["model_type"] in TEXT_FAMILIES
    definition = definition_of(checkpoint) if takes_text else None
    used = range(0 if definition else index, index + 1)
    blocks = [Block(checkpoint, stack, number) for number in used]
    checkpoint.require_all_read([stack.names_in(checkpoint).prefix.format(number) for number in used])
    original = single_layer.from_weights(stack.attention(checkpoint, index), options, data, TEXT_LENGTHS[-1])
    return replace(
        original,
        name=f"{name}-layer{index}",
        description=f"{name}, layer {index}: {original.description}",
        read_text=_layer_inputs(checkpoint, family, Tokenizer(definition), blocks, original.signature)
        if definition
        else None,
    )


def _layer_inputs(
    checkpoint: Checkpoint,
    family: Family,
    tokenizer: Tokenizer,
    blocks: Sequence[Block],
    signature: Signature,
) -> TextReader:
    """Text in, and out what the blocks before the last make of it."""
    stem, masking, (*before, own) = family.stem(), family.masking(), blocks
    length = _axes(checkpoint, stem, Options(seq_len=signature.lengths))[0].lengths[-1]
    samples = (
        partial(text.one_per_line, tokenizer, "refused")
        if signature.mask
        else partial(text.packed, tokenizer)
    )

    def read(lines: Iterable[TextItem], notes: list[str]) -> Iterator[Arrays]:
        for tokens in samples(length, lines, notes):
            x = _through(stem, masking, before, {name: tf.constant(array) for name, array in tokens.items()})
            yield {"x": np.asarray(own.attention_input(x))}

    return read
