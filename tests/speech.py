"""A tiny Whisper that hears a second at a time, and sounds for it. recorded/record_speech.py ran both."""

import json
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints import seeded

RATE, WIDTH, BINS, POSITIONS, CONTEXT = 16_000, 64, 16, 50, 24
_LETTERS = [chr(one) for one in (*range(33, 127), *range(161, 173), *range(174, 324))]
_MARKERS = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "nospeech",
    "notimestamps",
]
IDS = {name: len(_LETTERS) + 1 + at for at, name in enumerate(_MARKERS)}
VOCABULARY = IDS["notimestamps"] + POSITIONS + 2

_ENDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["endoftext"])
_ENDS["decoder_start_token_id"] = IDS["startoftranscript"]
CONFIG = _ENDS | {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "d_model": WIDTH,
    "num_mel_bins": BINS,
    "vocab_size": VOCABULARY,
    "max_source_positions": POSITIONS,
    "max_target_positions": CONTEXT,
    "encoder_layers": 1,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 80,
}
# Random weights would write bytes that are no text, so all but the letters and the space are suppressed.
_WRITTEN = [*range(ord("a") - 33, ord("z") - 32), _LETTERS.index("Ġ"), IDS["endoftext"]]
ENGLISH_ONLY = _ENDS | {
    "is_multilingual": False,
    "no_timestamps_token_id": IDS["notimestamps"],
    "max_initial_timestamp_index": 5,
    "max_length": CONTEXT,
    "begin_suppress_tokens": [_LETTERS.index("Ġ"), IDS["endoftext"]],
    "suppress_tokens": [one for one in range(IDS["notimestamps"]) if one not in _WRITTEN],
}
GENERATION = ENGLISH_ONLY | {
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": IDS[code] for code in ("en", "de")},
    "task_to_id": {name: IDS[name] for name in ("transcribe", "translate")},
}
# Name -> the generation settings, the seed of the sound, and what is asked of the model.
DECODINGS = {
    **{f"detected {seed}": (GENERATION, seed, {}) for seed in range(4)},
    "german": (GENERATION, 0, {"language": "de"}),
    "translated": (GENERATION, 1, {"language": "en", "translate": True}),
    "english only": (ENGLISH_ONLY, 2, {}),
    "untimed": (GENERATION, 0, {"timestamps": False}),
}
_GERMAN_TO_ENGLISH = {"forced_decoder_ids": [[1, IDS["de"]], [2, IDS["translate"]]]}
# Name -> what a tuned checkpoint adds to generation_config.json, and to config.json.
TUNED = {
    "a task": ({"task": "translate"}, {}),
    "a language's name": ({"language": "German"}, {}),
    "a language's token": ({"language": "<|de|>", "task": "translate"}, {}),
    "forced": (_GERMAN_TO_ENGLISH, {}),
    "a forced task": ({"forced_decoder_ids": [[1, None], [2, IDS["translate"]]]}, _GERMAN_TO_ENGLISH),
    "forced by config.json": ({}, _GERMAN_TO_ENGLISH),
    "a language overrules": ({"language": "de"} | _GERMAN_TO_ENGLISH, {}),
    "a task overrules": ({"task": "transcribe"}, _GERMAN_TO_ENGLISH),
}
DRAWN = 40  # sequences of `drawn_logits`
SPECTROGRAMS = {"short": (80, 0.31), "nearly whole": (128, 0.995), "whole": (80, 1.0)}  # bins, seconds


def _shapes():
    shapes = {
        "encoder.conv1.weight": (WIDTH, BINS, 3),
        "encoder.conv2.weight": (WIDTH, WIDTH, 3),
        "encoder.embed_positions.weight": (POSITIONS, WIDTH),
        "decoder.embed_positions.weight": (CONTEXT, WIDTH),
        "decoder.embed_tokens.weight": (VOCABULARY, WIDTH),
    }
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        shapes[f"{side}.layer_norm.weight"], inner = (WIDTH,), CONFIG[f"{side}_ffn_dim"]
        for index in range(CONFIG[f"{side}_layers"]):
            own = {"fc1": (inner, WIDTH), "fc2": (WIDTH, inner), "final_layer_norm": (WIDTH,)}
            for name in attentions:
                own[f"{name}_layer_norm"] = (WIDTH,)
                own |= {f"{name}.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
            shapes |= {f"{side}.layers.{index}.{name}.weight": shape for name, shape in own.items()}
    biased = [name for name in shapes if "embed" not in name and "k_proj" not in name]
    return shapes | {name.replace("weight", "bias"): shapes[name][:1] for name in biased}


def _seeded(name, shape):
    # Loud positions make each step differ, and a loud table makes the choice at each clear.
    gain = 24 if "decoder.embed_positions" in name else 4 if "embed_tokens" in name else 1
    return gain * seeded(name, shape) * (1 if "bias" not in name else 0.25)


def whisper(folder, generation=GENERATION, **config):
    folder = folder / "whisper"
    folder.mkdir(parents=True, exist_ok=True)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    words = {word: at for at, word in enumerate([*_LETTERS, "Ġa"])}
    files = {
        "config.json": CONFIG | config,
        "generation_config.json": generation,
        "preprocessor_config.json": {"feature_size": BINS, "chunk_length": 1, "sampling_rate": RATE},
        "tokenizer.json": {
            "added_tokens": [{"id": at, "content": f"<|{name}|>", **flags} for name, at in IDS.items()],
            "model": {"type": "BPE", "vocab": words, "merges": ["Ġ a"]},
        },
    }
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    tensors = {f"model.{name}": _seeded(name, shape) for name, shape in _shapes().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def voice(seconds, seed=0, rate=RATE):
    """Tones that each swell and fade a few times a second. It is the same sound at any rate from 16 kHz."""
    random, time = np.random.RandomState(seed), np.arange(round(seconds * rate)) / rate
    tones = (
        np.sin(2 * np.pi * pitch * time) * (0.02 + np.sin(np.pi * pace * time + phase) ** 4)
        for pitch, pace, phase in random.uniform((100, 2, 0), (6000, 5, 3), (24, 3))
    )
    return (sum(tones) / 30).astype(np.float32)


def drawn_logits(seed, step):
    """Random, with the next few timestamps about as likely as a letter, so that every rule is tried."""
    logits = 2 * np.random.RandomState(100 * seed + step).standard_normal(VOCABULARY)
    logits[IDS["notimestamps"] + 1 :] += 1 - np.abs(np.arange(POSITIONS + 1) - 2 * step) / 3
    logits[IDS["nospeech"]] = -9
    return logits.astype(np.float32)


def write_wav(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim > 1 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())
    return path


class ByLevel:
    """In place of the voice detector, which takes `voice` for none: any sound is a voice."""

    def __call__(self, chunks):
        return (np.ptp(chunks, axis=1) > 1e-5).astype(float)


PROMPTS = Path("/usr/share/asterisk/sounds/en")
needs_human_speech = pytest.mark.skipif(
    not ((PROMPTS / "vm-no.g722").exists() and shutil.which("ffmpeg")),
    reason="needs Debian's asterisk-core-sounds-en-g722 and ffmpeg",
)


def human(*names):
    """Debian's telephone prompts, one after another."""
    coded = b"".join((PROMPTS / f"{name}.g722").read_bytes() for name in names)
    command = ["ffmpeg", "-v", "error", "-f", "g722", "-i", "-", "-f", "f32le", "-"]
    return np.frombuffer(subprocess.run(command, input=coded, capture_output=True, check=True).stdout, "f4")


def ringing(seconds):
    time = np.arange(round(seconds * RATE)) / RATE
    return 0.15 * (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)) * (time % 6 < 2)


def silence(seconds):
    return np.zeros(round(seconds * RATE))
