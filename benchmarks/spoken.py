"""Test speech from espeak-ng, and how much of it was heard. The tests use this too, so it needs no peer."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

WHISPER = "openai/whisper-tiny"
WORDS_A_MINUTE = 150


def spoken(folder: Path, texts: Sequence[str], voices: Sequence[str] = ("en-us",)) -> list[Path]:
    """A WAV file for each text, at espeak-ng's own 22,050 Hz."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("espeak-ng makes the speech. On Debian or Ubuntu: sudo apt-get install espeak-ng")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{index:03}.wav" for index in range(len(texts))]
    for index, (path, text) in enumerate(zip(paths, texts, strict=True)):
        options = ["-v", voices[index % len(voices)], "-s", str(WORDS_A_MINUTE), "-w", str(path)]
        subprocess.run(["espeak-ng", *options, "--stdin"], input=text, text=True, check=True)
    return paths


def share_of_words(expected: Sequence[str], found: Sequence[str]) -> float:
    """Of the expected words, how many were found in order. Case and punctuation do not count."""
    kept = total = 0
    for texts in zip(expected, found, strict=True):
        wanted, got = (re.findall(r"[\w']+", text.lower()) for text in texts)
        kept += sum(run.size for run in SequenceMatcher(None, wanted, got, False).get_matching_blocks())
        total += len(wanted)
    return kept / total
