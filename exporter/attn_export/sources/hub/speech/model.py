"""Join Whisper's encoder and decoder into one model."""

from dataclasses import replace

from attn_export.data.recogniser import Recogniser
from attn_export.model.original import Original, Tensor, Tensors
from attn_export.options import Options
from attn_export.sources.hub.architecture import EncoderDecoder
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.modeling.decoder import DecoderModel
from attn_export.sources.hub.modeling.encoder import EncoderModel
from attn_export.sources.hub.modeling.heads import hidden_states
from attn_export.sources.hub.modeling.layers import Parts
from attn_export.sources.hub.settings.tokenizer import definition_of
from attn_export.sources.hub.speech.settings import GENERATION, audio_of, prompt_notes, task_of
from attn_export.sources.hub.speech.timestamps import writes_timestamps
from attn_export.sources.hub.speech.uncached import Uncached
from attn_export.sources.names import stem_of
from attn_runtime.bundle.signature import BATCH, SEQ, Axis, Role, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.tasks.speech.decoding import FEATURES, TOKENS

MIN_CONTEXT = 8  # the prompt, and a segment of a few tokens


def recogniser(checkpoint: Checkpoint, model: EncoderDecoder, options: Options) -> Original | None:
    """None if only the encoder is wanted, or only it can be had."""
    if options.stream is False:
        return None
    definition = _definition_if_whole(checkpoint, is_required=bool(options.stream))
    if definition is None:
        return None
    described, context = model.decoder(), _context(checkpoint, options)
    encoder = EncoderModel(checkpoint, model.encoder)
    stem, width, vocabulary = encoder.stem, model.encoder.width, checkpoint.size("vocab_size")
    audio = audio_of(checkpoint, stem)
    task = task_of(checkpoint, audio)
    decoder = DecoderModel(checkpoint, described, "decoder", "decoder_norm")
    checkpoint.require_all_read()

    def encode(features: Tensor) -> Tensor:
        return encoder({FEATURES: features}, stem.tokens)

    def forward(inputs: Tensors) -> Tensors:
        encoded = encode(inputs[FEATURES])
        logits = decoder.logits(decoder.hidden(inputs[TOKENS], [encoded] * len(decoder.blocks)))
        return {"last_hidden_state": encoded, "logits": logits}

    listen = Uncached(encode, decoder, context).listen
    if not checkpoint.settings(GENERATION).get("return_timestamps"):  # false is in every stock checkpoint
        task = replace(task, timestamps=writes_timestamps(listen, task, audio))
    tokens = TensorSpec(TOKENS, "int32", (BATCH, SEQ), vocabulary, task.start, Role.TOKENS)
    logits = TensorSpec("logits", "float32", (BATCH, SEQ, vocabulary), role=Role.LOGITS)
    axes = (Axis(SEQ, (context,), pads=True),)
    return Recogniser(
        stem_of(checkpoint.name),
        checkpoint.description(f"{len(encoder.blocks)} + {len(decoder.blocks)}", width),
        Parts([*encoder.layers, *decoder.layers], "whisper"),
        forward,
        Signature(
            (*stem.inputs, tokens),
            (*hidden_states(stem.tokens, width).outputs, logits),
            1,
            axes,
            only_streams=True,
        ),
        task=task,
        notes=prompt_notes(task),
        tokenizer=definition,
        listen=listen,
    )


def _definition_if_whole(checkpoint: Checkpoint, is_required: bool) -> str | None:
    """The tokenizer, if the checkpoint has all that transcribing takes."""
    if checkpoint.settings(GENERATION).get("no_timestamps_token_id") is None:
        lacking = f"{GENERATION} with no_timestamps_token_id"
    elif (definition := definition_of(checkpoint)) is None:
        lacking = "tokenizer"
    elif not any(name.startswith("decoder.layers.") for name in checkpoint.tensors.unread):
        lacking = "decoder"
    else:
        return definition
    if is_required:
        raise AttnError(
            f"{checkpoint.name} has no {lacking}, so it cannot transcribe. Save the whole model and its "
            "processor in one folder, or leave --stream out to export the encoder alone."
        )
    return None


def _context(checkpoint: Checkpoint, options: Options) -> int:
    """How many tokens one window may have."""
    most = checkpoint.size("max_target_positions")
    if (options.batch or 1) > 1:
        raise AttnError(
            f"--batch is {options.batch}; Whisper transcribes one recording at a time. "
            "Leave the flag out, or add --no-stream to export the encoder alone."
        )
    context = options.lengths[-1] if options.lengths else most
    if options.lengths[1:] or not MIN_CONTEXT <= context <= most:
        raise AttnError(
            f"--seq-len is {','.join(map(str, options.lengths or [most]))}; for Whisper it is the most "
            f"tokens in one window, so give one number from {MIN_CONTEXT} to the checkpoint's {most}."
        )
    return context
