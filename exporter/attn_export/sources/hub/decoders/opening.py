"""Assemble a decoder family into a whole model."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from attn_export.model.original import Original, Tensors, before_logits
from attn_export.options import Options, require_scores_fit
from attn_export.sources.hub import text
from attn_export.sources.hub.blocks import Parts
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.decoders import gpt2, llama
from attn_export.sources.hub.decoders.attending import future_mask
from attn_export.sources.hub.decoders.blocks import Decoder, DecoderBlock, Sizes
from attn_export.sources.hub.decoders.rotary import angles_for
from attn_export.sources.hub.decoders.writing import generation_of, prompts_of, unapplied_settings
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.names import stem_of
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer

DECODERS: dict[str, Callable[[Checkpoint], Decoder]] = {
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": llama.describe_mistral,
    "qwen2": llama.describe_qwen2,
}
USUAL_CONTEXT = 1024
IDS, LOGITS = "input_ids", "logits"


def whole_decoder(checkpoint: Checkpoint, options: Options) -> Original:
    kind, name = checkpoint.config["model_type"], stem_of(checkpoint.name)
    decoder = DECODERS[kind](checkpoint)
    if checkpoint.architecture not in ("", decoder.architecture):
        raise checkpoint.unsupported(f"the class {checkpoint.architecture}", f"{decoder.architecture} is")
    sizes = decoder.sizes
    signature = _signature(checkpoint, sizes, options)
    task, definition = generation_of(checkpoint, LOGITS), definition_of(checkpoint)
    tokenizer = Tokenizer(definition) if definition else None
    if tokenizer:
        task = replace(task, preprocessor=prompts_of(checkpoint, tokenizer))

    table, final_norm = decoder.table(), decoder.final_norm()
    positions = decoder.positions() if decoder.positions else None
    blocks = [DecoderBlock(decoder, index) for index in range(sizes.blocks)]
    checkpoint.require_all_read(unused=re.compile(decoder.buffers))
    frequencies = decoder.frequencies

    def forward(inputs: Tensors) -> Tensors:
        x, length = table(inputs[IDS]), inputs[IDS].shape[1]
        if positions is not None:
            x += positions[:length]
        angles = None if frequencies is None else angles_for(frequencies, length)
        future = future_mask(length)
        for block in blocks:
            x = block(x, future, angles)
        return {LOGITS: table(final_norm(before_logits(x)), reverse=True)}

    no_text = "The checkpoint has no tokenizer.json, so the bundle takes ids only, and cannot `generate`."
    return Original(
        name,
        f"{name}: {kind}, {sizes.blocks} blocks, width {sizes.width}",
        Parts([table, *blocks, final_norm]),
        forward,
        signature,
        task=task,
        notes=unapplied_settings(checkpoint) if tokenizer else (no_text,),
        tokenizer=definition,
        read_text=partial(text.running, tokenizer, signature.lengths[-1]) if tokenizer else None,
    )


def _signature(checkpoint: Checkpoint, sizes: Sizes, options: Options) -> Signature:
    if options.layer is not None:
        raise AttnError(
            f"--layer takes one attention layer of an encoder; {checkpoint.name} is a language model. "
            "Leave the flag out, to export it whole."
        )
    options.require_whole_model()
    streams = options.stream is not False
    lengths = options.lengths or (min(sizes.positions, USUAL_CONTEXT),)
    if lengths[-1] > sizes.positions:
        raise AttnError(
            f"--seq-len is {lengths[-1]}; {checkpoint.name} has only {sizes.positions} positions."
        )
    if streams and len(lengths) > 1:
        raise AttnError(
            f"--seq-len lists {len(lengths)} lengths; for a language model it is one number, the context. "
            "Shorter texts fit, and cost less."
        )
    if streams and options.batch not in (None, 1):
        raise AttnError(f"--batch is {options.batch}; a language model writes one text at a time. Drop it.")
    batch, vocabulary = options.batch or 1, checkpoint.size("vocab_size")
    require_scores_fit(batch, sizes.heads, lengths[-1])
    return Signature(
        (TensorSpec(IDS, "int32", (BATCH, SEQ), limit=vocabulary, role=Role.TOKENS),),
        (TensorSpec(LOGITS, "float32", (BATCH, SEQ, vocabulary), role=Role.LOGITS),),
        batch,
        (Axis(SEQ, lengths, pads=True),),
        only_streams=streams,
    )
