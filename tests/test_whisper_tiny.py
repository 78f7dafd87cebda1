"""openai/whisper-tiny on speech from espeak-ng and from people. One test, so that it is exported once."""

import subprocess

import numpy as np
import pytest

import attn_runtime
from attn_export.options import Options
from attn_export.sources.loader import open_source
from attn_runtime.tasks.speech.audio import blocks_of
from attn_runtime.tasks.speech.spectrogram import log_mel
from benchmarks.corpus import sentences
from benchmarks.spoken import WHISPER, share_of_words, spoken
from tests.conftest import ROOT
from tests.speech import RATE, human, needs_human_speech, ringing, silence

pytestmark = pytest.mark.hub

EVERYDAY = (ROOT / "examples/sentences.txt").read_text("utf-8").splitlines()
SPANISH = "Buenos días, hoy vamos a hablar de la historia de España."


def samples_in(path):
    return np.concatenate(list(blocks_of(path, RATE, None, [])))


def float_texts(paths):
    original = open_source(WHISPER, Options(), None)
    task = original.task
    tokens = (original.own_tokens(log_mel(task.preprocessor, samples_in(path))[None])[0] for path in paths)
    return [original.vocabulary.decode(one[one < task.end]) for one in tokens]


@needs_human_speech
def test_whisper_tiny(export, tmp_path):
    spoken(tmp_path / "calibration", sentences(8, 16)[:10], ("en-us", "en"))
    result = export(WHISPER, precision="int8", calibration=tmp_path / "calibration")
    assert (result.models[0].float_sites, result.models[0].bytes < 45e6) == ((), True)
    model, clips = attn_runtime.load(result.bundle), spoken(tmp_path / "unseen", EVERYDAY)

    texts = [model.transcribe(clip).text for clip in clips]
    assert share_of_words(float_texts(clips), texts) > 0.93
    assert share_of_words(EVERYDAY, texts) > 0.75

    subprocess.run(
        ["sox", clips[0], "-r", "48000", "-c", "2", tmp_path / "a.flac", "vol", "0.01"], check=True
    )
    assert share_of_words(texts[:1], [model.transcribe(tmp_path / "a.flac").text]) > 0.75

    (spanish,) = spoken(tmp_path / "spanish", [SPANISH], ["es"])
    transcript = model.transcribe(spanish)
    assert (transcript.language, share_of_words([SPANISH], [transcript.text]) > 0.8) == ("es", True)
    assert "Spain" in model.transcribe(spanish, translate=True).text

    (speech,) = map(samples_in, spoken(tmp_path / "long", [" ".join(EVERYDAY)]))
    pause, end = np.zeros(40 * RATE, np.float32), 40 + len(speech) / RATE
    transcript = model.transcribe(np.concatenate([pause, speech, pause]))
    assert end > 80
    assert share_of_words([" ".join(EVERYDAY)], [transcript.text]) > 0.75
    assert share_of_words([transcript.text], [" ".join(EVERYDAY)]) > 0.75  # nothing is written twice
    assert (transcript.segments[0].start, transcript.segments[-1].end) == pytest.approx((40, end), abs=1.5)

    click = pause[: 5 * RATE].copy()
    click[RATE] = 0.5
    assert model.transcribe(click).segments == []
    assert model.task.timestamps
    check_human_speech(model)


def check_human_speech(model):
    speech = human("agent-pass", "all-circuits-busy-now", "auth-thankyou")
    said = "Please enter your password followed by the pound key. All circuits are busy now. Thank you."
    no = human("vm-no")
    loud = np.flatnonzero(np.abs(no) > 0.02)
    for samples in (
        np.concatenate([ringing(35), speech]),
        np.concatenate([no, ringing(20), speech]),
        np.concatenate([np.tile(no[loud[0] : loud[-1]], 19), silence(1), speech]),
        np.stack([speech, -speech], 1),
        (speech * 2**15).astype(np.int32),
    ):
        for timestamps in (True, False):
            transcript = model.transcribe(samples, timestamps=timestamps)
            assert (transcript.language, share_of_words([said], [transcript.text]) > 0.85) == ("en", True)
    for end in (28.6, 29.4, 30.1):  # of a sentence, near the window's edge
        first, last = human("auth-thankyou"), human("agent-pass")
        pause = silence(end - (len(first) + len(last)) / RATE)
        text = model.transcribe(np.concatenate([first, pause, last, human("all-circuits-busy-now")])).text
        assert [text.lower().count(word) for word in ("password", "key", "busy")] == [1, 1, 1]
