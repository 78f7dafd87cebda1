"""From files and arrays to the windows that Whisper hears."""

import struct
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile

from attn_runtime import AttnError
from attn_runtime.bundle.transcription import Speech
from attn_runtime.tasks.speech.audio import blocks_of
from attn_runtime.tasks.speech.spectrogram import log_mel
from attn_runtime.tasks.speech.windows import Recording
from tests.checkpoints import recorded
from tests.reference import snr
from tests.speech import RATE, SPECTROGRAMS, voice, write_wav

WHISPER = Speech()


def read(audio, rate=None):
    return np.concatenate(list(blocks_of(audio, RATE, rate)))


def windows(audio, progress=None):
    recording = Recording(WHISPER, blocks_of(audio, RATE), progress)
    while window := recording.next_window():
        yield window
        recording.skip(window.length)


def noise(seconds, level, slope=0.0):
    count = round(seconds * RATE)
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(count))
    samples = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(count, 1 / RATE), 20) ** slope, count)
    return samples * level / samples.std()


@pytest.mark.parametrize("name", SPECTROGRAMS)
def test_the_spectrogram_is_that_of_transformers(name):
    bins, seconds = SPECTROGRAMS[name]
    features = log_mel(Speech(bins=bins, frames=100), voice(seconds))
    np.testing.assert_allclose(features, recorded("speech.npz", "spectrogram")[name], atol=2e-4)


@pytest.mark.parametrize(
    ("file", "rate", "channels", "subtype", "decibels"),
    [
        ("a.wav", 16_000, 1, "PCM_U8", 20),
        ("a.wav", 22_050, 1, "PCM_16", 60),
        ("é a.WAV", 48_000, 6, "FLOAT", 60),
        ("a.flac", 44_100, 2, "PCM_24", 60),
    ],
)
def test_any_rate_and_channels(tmp_path, file, rate, channels, subtype, decibels):
    samples = np.zeros((2 * rate, channels))
    samples[:, -1] = voice(2, rate=rate)
    soundfile.write(tmp_path / file, samples, rate, subtype)
    found = read(tmp_path / file) * channels
    assert len(found) == 2 * RATE
    assert snr(voice(2)[200:-200], found[200:-200]) > decibels


def test_arrays_of_each_type():
    samples = voice(0.5).astype(float)
    for array in (samples, samples[:, None], (samples * 2**15).astype(">i2"), (samples * 2**31).astype("i4")):
        np.testing.assert_allclose(read(array), samples, atol=1e-4)
    np.testing.assert_allclose(read(np.rint(samples * 128 + 128).astype("u1")), samples, atol=0.005)
    assert snr(samples[200:-200], read(voice(0.5, rate=32_000), 32_000)[200:-200]) > 60


@pytest.mark.parametrize("stated", [0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_states_no_length(tmp_path, stated):
    content = bytearray(write_wav(tmp_path / "a.wav", voice(1)).read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", stated)
    (tmp_path / "a.wav").write_bytes(content)
    assert len(read(tmp_path / "a.wav")) == RATE


def test_nor_does_a_flac(tmp_path):
    soundfile.write(tmp_path / "a.flac", voice(1), RATE)
    content = (tmp_path / "a.flac").read_bytes()
    (tmp_path / "a.flac").write_bytes(content[:22] + bytes(4) + content[26:])
    assert soundfile.info(tmp_path / "a.flac").frames != RATE
    assert len(read(tmp_path / "a.flac")) == RATE


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("a.wav", lambda content: b"", "is empty"),
        ("a.wav", lambda content: content[:20], "damaged or is not audio"),
        ("a.wav", lambda content: content[:44], "cut short"),
        ("a.wav", lambda content: content[:9000], "cut short, and holds 8956 of 32000 bytes"),
        ("a.wav", lambda content: b"Dear diary, " * 50, "damaged or is not audio"),
        ("a.wav", lambda content: content[:24] + struct.pack("<I", 1) + content[28:], "sample rate 1;"),
        ("a.flac", lambda content: content[: len(content) // 2], "damaged"),
        ("a.flac", lambda content: content[:5000] + bytes(500) + content[5500:], "damaged"),
        ("a.raw", lambda content: content[44:], "damaged or is not audio"),
    ],
)
def test_damaged_files(tmp_path, file, change, message):
    path = tmp_path / file
    soundfile.write(path, voice(1), RATE, format="FLAC" if "flac" in file else "WAV")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(AttnError, match=f"{file}.*{message}"):
        read(path)


def test_files_that_hold_no_usable_samples(tmp_path):
    soundfile.write(tmp_path / "nan.wav", [0, np.nan], RATE, "FLOAT")
    write_wav(tmp_path / "none.wav", np.zeros(0))
    for name, message in {
        "nan.wav": "NaN",
        "none.wav": "no samples",
        "x.wav": "No such",
        "": "folder",
    }.items():
        with pytest.raises(AttnError, match=message):
            read(tmp_path / name)
    with pytest.raises(AttnError, match="a file states its own"):
        read(tmp_path / "nan.wav", 8000)


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.zeros(0), None, "is empty"),
        (np.array([0, np.inf]), None, "NaN or infinity"),
        (np.zeros((2, 500)), None, r"shape \[2, 500\].*Transpose"),
        (np.zeros((1, 80, 30)), None, "A spectrogram goes to `run`"),
        (np.full(9, 20_000.0), None, "divide them by 32768"),
        (np.arange(9), None, "array of int64"),
        (b"RIFF", None, "np.frombuffer"),
        (None, None, "NoneType"),
        (["a.wav", "b.wav"], None, "a list; expected one path"),
        ([[0.0], [0.0, 0.0]], None, "ragged"),
        (np.zeros(9), 16, "sample rate 16;"),
        (np.zeros(9), "16000", "sample rate '16000'"),
    ],
)
def test_wrong_arrays(audio, rate, message):
    with pytest.raises(AttnError, match=message):
        read(audio, rate)


def test_each_library_is_needed_only_for_its_own_job(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    assert len(read(write_wav(tmp_path / "a.wav", voice(1)))) == RATE
    with pytest.raises(AttnError, match="pip install soxr"):
        read(voice(1), 8000)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert len(read(voice(1))) == RATE
    with pytest.raises(AttnError, match="pip install soundfile"):
        read(tmp_path / "a.wav")


QUIET = {
    "zeros": lambda: np.zeros(70 * RATE),
    "one sample": lambda: np.ones(1),
    "an offset": lambda: np.full(RATE, 0.1),
    "dither": lambda: np.rint(noise(35, 0.5)) / 32768,
    "hiss": lambda: noise(5, 0.003),
    "a moment of hiss": lambda: noise(0.7, 0.003),
    "rumble": lambda: noise(35, 0.05, slope=1),
    "hum": lambda: 0.1 * np.sin(np.arange(5 * RATE) * 2 * np.pi * 50 / RATE) + noise(5, 0.001),
    "a fan switched on": lambda: np.concatenate([np.zeros(RATE), noise(4, 0.01, slope=0.5)]),
}


@pytest.mark.parametrize("name", QUIET)
def test_silence_and_steady_noise_never_reach_the_model(name):
    assert not list(windows(QUIET[name]()))


def test_quiet_noisy_and_brief_sounds_do():
    sound = voice(3)
    for samples in (sound / 1000, sound + noise(3, sound.std()), sound[:4000]):
        assert [(one.start, one.length, one.is_last) for one in windows(samples)] == [(0, len(samples), True)]


@pytest.mark.parametrize("pause", [10, 29.9, 65])
def test_a_window_starts_just_before_a_late_sound(pause):
    samples = np.concatenate([np.zeros(round(pause * RATE)), voice(2)])
    (window,) = windows(samples + noise(pause + 2, 1e-4))
    assert pause - 0.7 < window.start / RATE < pause - 0.3


def test_a_long_file_is_read_in_flat_memory(tmp_path):
    path = write_wav(tmp_path / "a.wav", np.tile(voice(1, rate=22_050), 400), 22_050)
    seconds = []
    tracemalloc.start()
    starts = [window.start for window in windows(path, seconds.append)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (starts, sum(seconds)) == (list(range(0, 400 * RATE, 30 * RATE)), 400)
    assert peak < 16 << 20  # the whole recording would take 35 MB
