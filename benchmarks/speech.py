"""whisper-tiny from file to text, on clips of about 5 s, beside CTranslate2 int8. Needs espeak-ng."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import attn_runtime
from benchmarks import whisper_peer
from benchmarks.contest import Entry, ours
from benchmarks.corpus import sentences
from benchmarks.spoken import WHISPER, share_of_words, spoken
from benchmarks.tables import Row
from benchmarks.workloads import Workload

TIMED, ROUNDS, SECONDS = 8, 3, 5.0
CLEAR = 0.9  # a clip is clear speech if the float model finds this share of the words that were said
Transcriber = Callable[[Path], str]


@dataclass(frozen=True)
class _Spoken(Workload):
    @cached_property
    def calibration(self) -> Any:
        return spoken(self.folder / "calibration", sentences(8, 16)[:40], ("en-us", "en", "en-us+f3"))


def _ours(entry: Entry) -> tuple[str, Transcriber]:
    model = attn_runtime.load(entry.path, threads=1)
    return model.runtime, lambda path: model.transcribe(path, language="en").text


def speech() -> list[Row]:
    import soundfile

    workload = _Spoken("whisper-tiny", WHISPER)
    everyday = Path("examples/sentences.txt").read_text("utf-8").splitlines()
    said = everyday + sentences(8, 16)[40:120]
    clips = spoken(workload.folder / "unseen", said)
    timed = sorted(clips, key=lambda path: abs(soundfile.info(path).duration - SECONDS))[:TIMED]

    entries = ours(workload, "float32", ["onnx"], precision="float32", calibration=None)
    entries += ours(workload, "int8")
    racers = [(entry.name, entry.megabytes, *_ours(entry)) for entry in entries]
    folder = whisper_peer.converted(WHISPER, workload.folder / "ctranslate2")
    size = (folder / "model.bin").stat().st_size / 1e6
    racers.append(("faster-whisper int8", size, "CTranslate2", whisper_peer.transcriber(folder)))

    gc.freeze()  # faster-whisper collects garbage for each file, and should not pay for TensorFlow's objects
    texts = [list(map(transcribe, clips)) for *_, transcribe in racers]  # this warms them up too
    seconds: list[list[float]] = [[] for _ in racers]
    for path in timed * ROUNDS:  # in turns, so that all meet the same noise
        for (*_, transcribe), own in zip(racers, seconds, strict=True):
            began = time.perf_counter()
            transcribe(path)
            own.append(time.perf_counter() - began)
    gc.unfreeze()
    clear = [share_of_words([one], [text]) >= CLEAR for one, text in zip(said, texts[0], strict=True)]

    def kept(found: list[str], chosen: list[bool]) -> str:
        return f"{share_of_words(list(compress(texts[0], chosen)), list(compress(found, chosen))):.1%}"

    return [
        {
            "runtime": runtime,
            "file": name,
            "ms_1": 1e3 * statistics.median(own),
            "times_ctranslate2": statistics.median(seconds[-1]) / statistics.median(own),
            f"float's words, {sum(clear)} clear clips": kept(found, clear),
            f"float's words, all {len(clips)}": kept(found, [True] * len(clips)),
            "words said": f"{share_of_words(said, found):.1%}",
            "mb": megabytes,
        }
        for (name, megabytes, runtime, _), own, found in zip(racers, seconds, texts, strict=True)
    ]
