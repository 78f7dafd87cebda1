"""Assemble a checkpoint's family into a whole model, or take one attention layer from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from attn_export.data.reading import Data
from attn_export.model.original import Original, Tensor, Tensors, TextReader
from attn_export.options import TEXT_LENGTHS, Options
from attn_export.sources import single_layer
from attn_export.sources.hub import text
from attn_export.sources.hub.blocks import Block, Family, Parts, Stem, norm
from attn_export.sources.hub.checkpoint import Checkpoint, opened
from attn_export.sources.hub.families import bert, dinov2, distilbert, roberta, vit, whisper
from attn_export.sources.hub.stems import MASK
from attn_export.sources.lengths import text_axis
from attn_export.sources.naming import choose_layer, stem_of
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Axis, Signature
from attn_runtime.bundle.task import Text
from attn_runtime.errors import AttnError

FAMILIES = {
    "bert": bert.describe,
    "dinov2": dinov2.describe,
    "distilbert": distilbert.describe,
    "roberta": roberta.describe,
    "vit": vit.describe,
    "whisper": whisper.describe,
}


def open_checkpoint(name: str, options: Options, data: Data | None) -> Original:
    with opened(name) as checkpoint:
        kind = checkpoint.config.get("model_type")
        if kind not in FAMILIES:
            raise checkpoint.unsupported(f"the model type {kind!r}", f"{', '.join(FAMILIES)} are")
        checkpoint.require(quantization_config=None, auto_map=None)
        family = FAMILIES[kind](checkpoint)
        if options.layer is None:
            return _whole(checkpoint, family, options)
        return _one_layer(checkpoint, family, options, data)


def _through(stem: Stem, blocks: Sequence[Block], inputs: Tensors) -> Tensor:
    x = stem.run(inputs)
    keep = tf.cast(inputs[MASK], tf.float32) if MASK in inputs else None
    for block in blocks:
        x = block(x, keep)
    return x


def _axes(checkpoint: Checkpoint, stem: Stem, options: Options) -> tuple[Axis, ...]:
    wanted = options.lengths
    if not stem.max_length:
        if wanted:
            raise AttnError(
                f"--seq-len does not apply: {checkpoint.name} takes {stem.inputs[0].shape_text()}."
            )
        return ()
    if wanted and wanted[-1] > stem.max_length:
        raise AttnError(f"--seq-len is {wanted[-1]}; {checkpoint.name} has only {stem.max_length} positions.")
    return (text_axis(options, stem.max_length),)


def _whole(checkpoint: Checkpoint, family: Family, options: Options) -> Original:
    options.require_whole_model()
    stack, stem, head = family.stack, family.stem(), family.head()
    axes, is_text = _axes(checkpoint, stem, options), bool(stem.max_length)
    blocks = [
        Block(checkpoint, stack, index, head.first_token_only and index == stack.count - 1)
        for index in range(stack.count)
    ]
    final = [norm(checkpoint, family.final_norm, "final_norm", stack)] if family.final_norm else []

    def forward(inputs: Tensors) -> Tensors:
        x = _through(stem, blocks, inputs)
        return head.run(final[0](x) if final else x, inputs.get(MASK))

    tokenizer = text.tokenizer_of(checkpoint) if is_text else None
    return Original(
        stem_of(checkpoint.name),
        f"{stem_of(checkpoint.name)}: {checkpoint.config['model_type']}, {stack.count} blocks, "
        f"width {stack.width}",
        Parts([*stem.layers, *blocks, *final, *head.layers]),
        forward,
        Signature(stem.inputs, head.outputs, options.batch or 1, axes),
        task=replace(head.task, preprocessor=Text() if tokenizer else stem.preprocessor),
        notes=("The checkpoint has no tokenizer.json or vocab.txt, so the bundle takes ids only.",)
        * (is_text and not tokenizer),
        tokenizer=tokenizer,
        read_text=partial(text.one_per_line, tokenizer, axes[0].lengths[-1]) if tokenizer else None,
    )


def _one_layer(checkpoint: Checkpoint, family: Family, options: Options, data: Data | None) -> Original:
    names = [f"block{index}" for index in range(family.stack.count)]
    index = names.index(choose_layer(names, options.layer, checkpoint.name))
    original = single_layer.from_weights(
        family.stack.attention(checkpoint, index), options, data, TEXT_LENGTHS[-1]
    )
    name = stem_of(checkpoint.name)
    return replace(
        original,
        name=f"{name}-layer{index}",
        description=f"{name}, layer {index}: {original.description}",
        read_text=_layer_inputs(checkpoint, family, index, original.signature)
        if data and data.is_text
        else None,
    )


def _layer_inputs(
    checkpoint: Checkpoint, family: Family, index: int, signature: Signature
) -> TextReader | None:
    """Text in, and out what the blocks before this one make of it."""
    tokenizer, stem = text.tokenizer_of(checkpoint), family.stem()
    if not (tokenizer and stem.max_length):
        return None
    length = _axes(checkpoint, stem, Options(seq_len=signature.lengths))[0].lengths[-1]
    *before, own = (Block(checkpoint, family.stack, number) for number in range(index + 1))

    def read(lines: Iterable[str], notes: list[str]) -> Iterator[Arrays]:
        for tokens in (text.one_per_line if signature.mask else text.packed)(tokenizer, length, lines, notes):
            x = _through(stem, before, {name: tf.constant(array) for name, array in tokens.items()})
            yield {"x": np.asarray(own.attention_input(x))}

    return read
