"""Decode an audio file. The rule for every format: all that it holds, and a note if it is not as it says."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError, first_line
from attn_runtime.tasks.speech import containers
from attn_runtime.tasks.speech.containers import CUT, Part

_EXPECTED = "Expected a WAV, FLAC, MP3, Ogg Vorbis or Opus file"
_CONVERT = "convert others with `ffmpeg -i IN OUT.wav`"
_UNSUPPORTED = {
    "M4A or MP4": rb"....ftyp",
    "AAC": rb"\xff[\xf0\xf1\xf8\xf9]",
    "WebM or Matroska": rb"\x1a\x45\xdf\xa3",
    "WMA": rb"\x30\x26\xb2\x75",
    "AMR": rb"#!AMR",
    "FLAC in Ogg": rb"OggS.{24}\x7fFLAC",
    "Speex": rb"OggS.{24}Speex",
}
_UNIMPLEMENTED = 18  # libsndfile's error number
_UNSTATED_FRAMES = 1 << 62
_LONGEST_DAMAGE = 600  # seconds


def blocks_in(path: str, values: int, notes: list[str]) -> Generator[tuple[int, Array], None, None]:
    """The rate, and about `values` of [samples, channels], for each block of the file."""
    soundfile, is_empty = _soundfile(), True
    faults: list[str] = []
    errors: list[Exception] = []

    class InOrder(soundfile.SoundFile):  # type: ignore[name-defined]
        def seekable(self) -> bool:  # else each read ends in a seek, which a FLAC of unstated length fails
            return False

    def open_sound(file: IO[bytes]) -> Any:
        # By descriptor: through a Python object, libsndfile would take Ctrl-C for the file's end.
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return InOrder(os.dup(file.fileno()))

    with ExitStack() as stack:
        file = _opened(path, stack)
        stack.callback(_note, faults, notes)  # also if the reader wants only the file's start
        for part in containers.parts_of(file, faults):
            try:
                with ExitStack() as own:
                    for block in _decoded(partial(open_sound, _alone(file, part, own)), values, faults):
                        is_empty = False
                        yield block
            except RuntimeError as error:
                errors.append(error)
                faults.append("has a part that cannot be decoded")
    if is_empty:
        raise _unreadable(path, errors)


def _note(faults: list[str], notes: list[str]) -> None:
    if faults:
        notes.append(f"The file {' and '.join(dict.fromkeys(faults))}. What could be decoded was used.")


def _soundfile() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:  # OSError if it finds no libsndfile
        raise AttnError(
            f"audio files need soundfile ({first_line(error)}). Run `pip install soundfile soxr`, "
            "or on a 32-bit system `sudo apt install python3-soundfile`."
        ) from None
    return soundfile


def _opened(path: str, stack: ExitStack) -> IO[bytes]:
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for some names)
        raise AttnError(f"{path} is a folder. {_EXPECTED}.")
    try:
        file: IO[bytes] = stack.enter_context(Path(path).open("rb", buffering=0))  # noqa: SIM115
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise AttnError(f"cannot read {path}: {cause}. {_EXPECTED}.") from None
    if not file.seekable():
        pipe, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, file)
    if not file.seek(0, os.SEEK_END):
        raise AttnError(f"{path} is empty. {_EXPECTED}.")
    head = containers.read(file, containers.after_id3(file, 0), 64)
    for name, signature in _UNSUPPORTED.items():
        if re.match(signature, head, re.DOTALL):
            raise AttnError(f"{path} is {name}, which is not supported. {_EXPECTED}; {_CONVERT}.")
    return file


def _alone(file: IO[bytes], part: Part, stack: ExitStack) -> IO[bytes]:
    """The part as a file of its own."""
    if part == Part(0, file.seek(0, os.SEEK_END)):
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(part.header)
    for at in range(part.start, part.end, containers.STEP):
        copy.write(containers.read(file, at, min(containers.STEP, part.end - at)))
    copy.flush()
    return copy


def _decoded(open_sound: Callable[[], Any], values: int, faults: list[str]) -> Iterator[tuple[int, Array]]:
    sound, at, count, has_failed = open_sound(), 0, 0, False
    kind, log = sound.format, sound.extra_info
    try:
        while at < sound.frames:
            block = np.full((min(values // sound.channels, sound.frames - at), sound.channels), np.nan, "f4")
            try:
                block = sound.read(out=block)
            except RuntimeError:  # it does not say how far it came
                block, has_failed = block[~np.isnan(block[:, 0])], True
            if len(block):
                at, count = at + len(block), count + len(block)
                yield sound.samplerate, block
            elif has_failed and (resumed := _past_damage(open_sound, sound, at)):
                sound, at = resumed
            else:
                break
    finally:
        sound.close()
    if kind == "MP3":  # its stated length is rough, and its frames have been counted
        is_short = False
    elif kind in ("WAV", "WAVEX", "RF64", "FLAC", "OGG"):
        is_short = count < sound.frames < _UNSTATED_FRAMES
    else:  # libsndfile reads what is left, and says so only in its log
        is_short = "(should be" in log
    if (has_failed or is_short) and CUT not in faults:
        faults.append(f"is cut short or damaged, and gave {count / sound.samplerate:.1f} s of audio")


def _past_damage(open_sound: Callable[[], Any], stuck: Any, at: int) -> tuple[Any, int] | None:
    """A FLAC decoder stops for good at damage, but a new one can seek to a later place."""
    stuck_at, step = at, stuck.samplerate // 8 + 1
    while (at := stuck_at + step) < stuck.frames and step < _LONGEST_DAMAGE * stuck.samplerate:
        sound, step = open_sound(), 2 * step
        with suppress(RuntimeError):
            sound.seek(at)
            stuck.close()
            return sound, at
        sound.close()
    return None


def _unreadable(path: str, errors: list[Exception]) -> AttnError:
    if not errors:
        return AttnError(f"{path} is empty: it has a header and no samples. Record or copy it again.")
    if getattr(errors[0], "code", None) == _UNIMPLEMENTED:
        return AttnError(
            f"{path} has an encoding that is not supported, such as FLAC of 12, 20 or 32 bits. "
            f"{_EXPECTED}; {_CONVERT}."
        )
    cause = (getattr(errors[0], "error_string", "") or first_line(errors[0])).rstrip(".")
    return AttnError(f"cannot read {path}: it is damaged or is not audio ({cause}). {_EXPECTED}; {_CONVERT}.")
