"""What Whisper's settings say of its audio and of its special tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from attn_export.data.speech.features import speech_of
from attn_export.sources.hub.blocks import Stem
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.bundle.transcription import Speech, Transcription
from attn_runtime.errors import AttnError

GENERATION = "generation_config.json"


def audio_of(checkpoint: Checkpoint, stem: Stem) -> Speech:
    stated = stem.preprocessor.stated
    speech = speech_of(stem.preprocessor, stem.inputs[0])
    seconds = speech.window / speech.sample_rate
    implemented = {"feature_size": speech.bins, "chunk_length": seconds, "dither": 0, "padding_value": 0}
    for key, value in implemented.items():
        if stated.get(key, value) != value:
            raise checkpoint.unsupported(
                f"{key} = {stated[key]!r} in its feature extractor", f"for this model only {value:g} is"
            )
    words = f"WAV or FLAC to `transcribe`; to `run`, {stated['input']}"
    return replace(speech, stated={**stated, "input": words})


def task_of(checkpoint: Checkpoint, speech: Speech) -> Transcription:
    settings, vocabulary = checkpoint.settings(GENERATION), checkpoint.size("vocab_size")

    def wrong(key: str, expected: str) -> AttnError:
        return AttnError(
            f"{checkpoint.name}: {GENERATION} has {key} = {settings.get(key)!r:.60}; expected {expected}. "
            "Copy that file from the Whisper model that this one was trained from."
        )

    def ids(key: str, kind: type[Any]) -> Any:
        """One id, a list of them, or a dict of them by name."""
        found = settings.get(key)
        if found is None and kind is not int:
            return kind()
        if kind is int:
            found = checkpoint.config.get(key) if found is None else found
            found = found[0] if isinstance(found, list) and len(found) == 1 else found
        each = found.values() if isinstance(found, dict) else found if isinstance(found, list) else [found]
        if not isinstance(found, kind) or not all(type(one) is int and 0 <= one < vocabulary for one in each):
            raise wrong(key, f"{'an id' if kind is int else f'a {kind.__name__} of ids'} below {vocabulary}")
        return found

    end, untimed = ids("eos_token_id", int), ids("no_timestamps_token_id", int)
    if not end < untimed < vocabulary - 2:
        raise wrong("no_timestamps_token_id", "an id after eos_token_id, and before those of the timestamps")
    latest = settings.get("max_initial_timestamp_index")
    if latest is not None and not (isinstance(latest, int) and latest >= 0):
        raise wrong("max_initial_timestamp_index", "a whole number from 0 up")
    is_multilingual = settings.get("is_multilingual") is not False
    languages = {name.strip("<|>"): one for name, one in ids("lang_to_id", dict).items() if is_multilingual}
    if settings.get("is_multilingual") and not languages:
        raise wrong("lang_to_id", "the languages of a multilingual model")
    aims = ids("task_to_id", dict) if languages else {}
    return Transcription(
        "logits",
        preprocessor=speech,
        start=ids("decoder_start_token_id", int),
        end=end,
        no_speech=untimed - 1,
        first_timestamp=untimed + 1,
        latest_first_tick=latest,
        languages=languages,
        language=_own_language(settings, languages),
        transcribe=aims.get("transcribe"),
        translate=aims.get("translate"),
        # Markers are never written anyway, and without the end token nothing would stop.
        suppressed=tuple(one for one in ids("suppress_tokens", list) if one < end),
    )


def _own_language(settings: dict[str, Any], languages: dict[str, int]) -> str | None:
    """A checkpoint that was tuned for one language names it, or forces its token into second place."""
    named, forced = str(settings.get("language")).lower().strip("<|>"), settings.get("forced_decoder_ids")
    if named in languages:
        return named
    pairs = forced if isinstance(forced, list) else []
    return next((code for code, token in languages.items() if [1, token] in pairs), None)


def language_notes(checkpoint: Checkpoint, task: Transcription) -> tuple[str, ...]:
    named = checkpoint.settings(GENERATION).get("language")
    if task.language:
        return (f"The checkpoint asks for the language {task.language!r}, so `transcribe` assumes it.",)
    if named and task.languages:
        return (f"The checkpoint's language, {named!r:.40}, is no code; give its code to `transcribe`.",)
    return ()
