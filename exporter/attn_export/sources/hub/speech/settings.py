"""What Whisper's settings say of its audio and of its special tokens."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from attn_export.data.spectrogram import speech_of
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.modeling.stems import Stem
from attn_export.sources.hub.speech.languages import CODES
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
    words = f"a recording to `transcribe`; to `run`, {stated['input']}"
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
    language, translates = _own_prompt(checkpoint, languages, aims)
    return Transcription(
        "logits",
        preprocessor=speech,
        start=ids("decoder_start_token_id", int),
        end=end,
        no_speech=untimed - 1,
        first_timestamp=untimed + 1,
        latest_first_tick=latest,
        languages=languages,
        language=language,
        transcribe=aims.get("transcribe"),
        translate=aims.get("translate"),
        # Markers are never written anyway, and without the end token nothing would stop.
        suppressed=tuple(one for one in ids("suppress_tokens", list) if one < end),
        suppressed_first=tuple(ids("begin_suppress_tokens", list)),
        translates=translates,
    )


def _own_prompt(
    checkpoint: Checkpoint, languages: dict[str, int], aims: dict[str, int]
) -> tuple[str | None, bool]:
    """The checkpoint's language, and whether it translates, in transformers' order of precedence."""
    settings = checkpoint.settings(GENERATION)
    named, aim = settings.get("language"), settings.get("task")
    if not languages:
        return None, False
    if named is None and aim is None:
        forced = _forced(checkpoint, {*languages.values(), *aims.values()})
        language = next((code for code, token in languages.items() if token == forced.get(1)), None)
        return language, "translate" in aims and aims["translate"] in forced.values()
    language = None if named is None else str(named).lower().strip("<|>")
    language = CODES.get(str(language), language)
    for key, found, known in (("language", language, languages), ("task", aim, aims)):
        if found is not None and str(found) not in known:
            raise AttnError(
                f"{checkpoint.name}: {GENERATION} has {key} = {settings[key]!r:.60}; expected one of "
                f"{', '.join(sorted(known))}. Correct it, or remove it."
            )
    return language, aim == "translate"


def _forced(checkpoint: Checkpoint, markers: set[int]) -> dict[int, int | None]:
    """The older way to state a prompt: tokens by their place."""
    settings = checkpoint.settings(GENERATION)
    pairs = settings.get("forced_decoder_ids")
    if pairs is None:
        pairs = checkpoint.config.get("forced_decoder_ids")
    allowed = [None, settings["no_timestamps_token_id"], *markers]
    with suppress(TypeError, ValueError):
        forced = dict(pairs or [])
        if all(token in allowed for token in forced.values()):
            return forced if 1 in forced else {}  # transformers ignores a list that starts later
    raise checkpoint.unsupported(
        f"forced_decoder_ids = {pairs!r:.60}", "only a language, a task and no timestamps are"
    )


def prompt_notes(task: Transcription) -> tuple[str, ...]:
    notes = []
    if task.language:
        notes.append(f"The checkpoint asks for the language {task.language!r}, so `transcribe` assumes it.")
    if task.translates:
        notes.append("The checkpoint asks for translation, so `transcribe` writes English.")
    if not task.timestamps:
        notes.append("The model was tuned without timestamps, so `transcribe` gives a segment a window.")
    return tuple(notes)
