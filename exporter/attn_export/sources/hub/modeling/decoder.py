"""A decoder, as a plain causal pass over a whole sequence. `streaming/` derives its cache and its step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import keras
import numpy as np

from attn_export.model.attention import Projected
from attn_export.model.original import Original, Tensor, before_logits
from attn_export.model.positions import Positions
from attn_export.options import Options, require_scores_fit
from attn_export.sources.hub.architecture import Attention, Decoder
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.modeling import texts
from attn_export.sources.hub.modeling.layers import Block, Parts, filled, norm
from attn_export.sources.hub.settings.generation import generation_of, prompts_of, unapplied_settings
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.names import stem_of
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer

USUAL_CONTEXT = 8192
WHOLE_TOKENS = 1024  # the most that run as one pass, whose scores grow with the square
IDS, LOGITS = "input_ids", "logits"


def _table(checkpoint: Checkpoint, decoder: Decoder) -> Any:
    """The layer that turns ids into vectors and, in reverse, vectors into logits."""
    tensors, shape = checkpoint.tensors, (checkpoint.size("vocab_size"), decoder.width)
    # Of two tied tensors, safetensors may have kept either.
    only_head = decoder.is_tied and decoder.words not in tensors and decoder.head in tensors
    rows = tensors.get(decoder.head if only_head else decoder.words, *shape)
    head = rows if decoder.is_tied and decoder.head not in tensors else tensors.get(decoder.head, *shape)
    is_same = head is rows or np.array_equal(head, rows)
    if decoder.is_tied and not is_same:
        raise checkpoint.unsupported(
            f"tie_word_embeddings, and an {decoder.head} that differs from {decoder.words}",
            "one or the other is",
        )
    layer = keras.layers.ReversibleEmbedding(
        *shape, is_same, "zeros", logit_soft_cap=decoder.logit_cap, name="tokens"
    )
    return filled(layer, (None, None), *([rows] if is_same else [rows, head.T]))


class DecoderModel:
    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, block_name: str, norm_name: str) -> None:
        tensors, width = checkpoint.tensors, decoder.width
        self._table, self._word_scale = _table(checkpoint, decoder), decoder.word_scale
        self._positions = (
            tensors.get(decoder.positions, decoder.context, width) if decoder.positions else None
        )
        self.blocks = [
            Block(tensors, one, width, f"{block_name}{index}") for index, one in enumerate(decoder.blocks)
        ]
        self._norm = norm(tensors, decoder.final_norm, norm_name, width)
        self.layers = [self._table, *self.blocks, self._norm]

    def hidden(self, ids: Tensor, sources: Sequence[Tensor | Projected] = ()) -> Tensor:
        """`sources` has, for each block, what its cross-attention reads."""
        x, positions = self._table(ids), Positions(ids.shape[1])
        if self._word_scale != 1:
            x *= self._word_scale
        if self._positions is not None:
            x += self._positions[: ids.shape[1]]
        for block, source in zip_longest(self.blocks, sources):
            x = block(x, positions=positions, source=source)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._table(self._norm(before_logits(hidden)), reverse=True)


def language_model(checkpoint: Checkpoint, decoder: Decoder, options: Options) -> Original:
    signature = _signature(checkpoint, decoder, options)
    task, definition = generation_of(checkpoint, LOGITS), definition_of(checkpoint)
    tokenizer = Tokenizer(definition) if definition else None
    if tokenizer:
        task = replace(task, preprocessor=prompts_of(checkpoint, tokenizer))
    model = DecoderModel(checkpoint, decoder, "block", "final_norm")
    checkpoint.require_all_read(checkpoint.family.unused)
    longest = min(signature.lengths[-1], WHOLE_TOKENS) if signature.only_streams else None
    no_text = "The checkpoint has no tokenizer.json, so the bundle takes ids only, and cannot `generate`."
    notes = unapplied_settings(checkpoint) if tokenizer else (no_text,)
    if not options.lengths and signature.lengths[-1] < decoder.context:
        notes += (
            f"The context is {signature.lengths[-1]:,} tokens, of the checkpoint's {decoder.context:,}. "
            "--seq-len sets another.",
        )
    return Original(
        stem_of(checkpoint.name),
        checkpoint.description(len(model.blocks), decoder.width),
        Parts(model.layers),
        lambda inputs: {LOGITS: model.logits(model.hidden(inputs[IDS]))},
        signature,
        task=task,
        notes=notes,
        tokenizer=definition,
        read_text=partial(texts.running, tokenizer, longest or signature.lengths[-1]) if tokenizer else None,
        longest_sample=longest,
    )


def _signature(checkpoint: Checkpoint, decoder: Decoder, options: Options) -> Signature:
    if options.layer is not None:
        raise AttnError(
            f"--layer takes one attention layer of an encoder; {checkpoint.name} is a language model. "
            "Leave the flag out, to export it whole."
        )
    options.require_whole_model()
    streams = options.stream is not False
    lengths = options.lengths or (min(decoder.context, USUAL_CONTEXT if streams else WHOLE_TOKENS),)
    checkpoint.require_positions(lengths[-1], decoder.context)
    if streams and len(lengths) > 1:
        raise AttnError(
            f"--seq-len lists {len(lengths)} lengths; for a language model it is one number, the context. "
            "Shorter texts fit, and cost less."
        )
    if streams and options.batch not in (None, 1):
        raise AttnError(f"--batch is {options.batch}; a language model writes one text at a time. Drop it.")
    batch, vocabulary = options.batch or 1, checkpoint.size("vocab_size")
    branches = (residual.branch for residual in decoder.blocks[0].residuals)
    if not streams:
        require_scores_fit(
            batch, max(one.heads for one in branches if isinstance(one, Attention)), lengths[-1]
        )
    return Signature(
        (TensorSpec(IDS, "int32", (BATCH, SEQ), limit=vocabulary, role=Role.TOKENS),),
        (TensorSpec(LOGITS, "float32", (BATCH, SEQ, vocabulary), role=Role.LOGITS),),
        batch,
        (Axis(SEQ, lengths, pads=True),),
        only_streams=streams,
    )
