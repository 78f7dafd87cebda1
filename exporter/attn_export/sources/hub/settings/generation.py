"""What a checkpoint says about writing: where a text starts and stops, and how messages become one."""

from typing import Any

from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.settings.tokenizer import special_tokens
from attn_runtime.bundle.generation import Generation, Prompts
from attn_runtime.errors import AttnError
from attn_runtime.tasks.tokenizer import Tokenizer

_CONFIG = "generation_config.json"
# Setting -> the value at which it does nothing.
_NEUTRAL: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}
# What transformers samples with, where a checkpoint asks it to and says no more.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None, "min_p": None}


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.settings(_CONFIG) or checkpoint.config


def generation_of(checkpoint: Checkpoint, output: str) -> Generation:
    def tokens(key: str) -> tuple[int, ...]:
        given = _settings(checkpoint).get(key, checkpoint.config.get(key))
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(one) is int for one in ids):
            raise AttnError(f"{checkpoint.name} has {key} = {given!r:.60}; expected token ids. Correct it.")
        # A small model often keeps its class's default, which is no token of its own.
        return tuple(one for one in ids if 0 <= one < checkpoint.size("vocab_size"))

    start = next(iter(tokens("bos_token_id")), None)
    return Generation(
        output, start_token=start, stop_tokens=tokens("eos_token_id"), sampling=_sampling(checkpoint)
    )


def _sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    given = _settings(checkpoint)
    found = {key: given.get(key, usual) for key, usual in _SAMPLING.items()} if given.get("do_sample") else {}
    if given.get("repetition_penalty") != 1:
        found["repetition_penalty"] = given.get("repetition_penalty")
    # A top_k of 0 turns it off.
    return {key: value for key, value in found.items() if value is not None and (key, value) != ("top_k", 0)}


def unapplied_settings(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Notes on what transformers' `generate` would do unasked, and ours does not."""
    given, notes = _settings(checkpoint), []
    if stated := ", ".join(f"{key}={value!r}" for key, value in _sampling(checkpoint).items()):
        notes.append(f"The checkpoint suggests {stated}. --checkpoint-sampling applies that.")
    if others := [key for key, neutral in _NEUTRAL.items() if given.get(key) not in (None, neutral)]:
        notes.append(f"`generate` does not apply the checkpoint's {', '.join(others)}.")
    return tuple(notes)


def prompts_of(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Prompts:
    if not (tokenizer.token_format.is_byte_level or tokenizer.token_format.marks_spaces):
        raise checkpoint.unsupported(
            "a tokenizer that drops the spaces between words", "byte-level and SentencePiece ones are"
        )
    return Prompts(chat_template=_chat_template(checkpoint), special_tokens=special_tokens(checkpoint))


def _chat_template(checkpoint: Checkpoint) -> str | None:
    if path := checkpoint.files.find("chat_template.jinja"):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise AttnError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    given = checkpoint.settings("tokenizer_config.json").get("chat_template")
    if isinstance(given, list):  # the others are for tools and documents
        named = (one for one in given if isinstance(one, dict) and one.get("name") == "default")
        given = next(named, {}).get("template")
    if not isinstance(given, str | None):
        raise AttnError(
            f"{checkpoint.name}: tokenizer_config.json has chat_template = {given!r:.60}; expected a string. "
            "Save the tokenizer again with save_pretrained."
        )
    return given
