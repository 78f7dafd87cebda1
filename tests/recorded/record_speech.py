"""Record what transformers makes of the tiny Whisper and its sounds. Needs torch and transformers.

Run from the project's root: python -m tests.recorded.record_speech
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from tests import speech
from tests.checkpoints import RECORDED, change_tensors, seeded

TIMES = [[one] for one in range(speech.IDS["notimestamps"], speech.VOCABULARY)]


def features_of(samples, bins=speech.BINS):
    extractor = hf.WhisperFeatureExtractor(feature_size=bins, chunk_length=1)
    return extractor(samples, sampling_rate=speech.RATE, return_tensors="pt").input_features


def opened(folder):
    return hf.WhisperForConditionalGeneration.from_pretrained(folder).eval()


def by_the_rules(seed):
    """The tokens that follow the start, padded with the end token."""
    settings, end = hf.GenerationConfig(**speech.ENGLISH_ONLY), speech.IDS["endoftext"]
    suppress = hf.SuppressTokensLogitsProcessor(settings.suppress_tokens)
    times = hf.WhisperTimeStampLogitsProcessor(settings, begin_index=1)
    ids = [settings.decoder_start_token_id]
    while len(ids) < speech.CONTEXT and ids[-1] != end:
        fed, logits = torch.tensor([ids]), torch.tensor(speech.drawn_logits(seed, len(ids)))[None]
        ids.append(int(times(fed, suppress(fed, logits)).argmax()))
    return ids[1:] + [end] * (speech.CONTEXT - len(ids))


def record(scratch):
    arrays = {
        f"spectrogram/{name}": features_of(speech.voice(seconds), bins)[0]
        for name, (bins, seconds) in speech.SPECTROGRAMS.items()
    }
    inputs = {
        "input_features": features_of(speech.voice(0.8)),
        "decoder_input_ids": torch.tensor(np.random.RandomState(0).randint(0, speech.VOCABULARY, (1, 10))),
    }
    result = opened(speech.whisper(scratch))(**inputs)
    outputs = {"logits": result.logits, "last_hidden_state": result.encoder_last_hidden_state}
    arrays |= {f"forward/{name}": one for name, one in (inputs | outputs).items()}

    untied = speech.whisper(scratch / "untied", tie_word_embeddings=False)
    head = {"proj_out.weight": seeded("head", (speech.VOCABULARY, speech.WIDTH))}
    change_tensors(untied, lambda tensors: tensors | head)
    arrays["untied/logits"] = opened(untied)(**inputs).logits

    for name, (generation, seed, asked) in speech.DECODINGS.items():
        aim = "translate" if asked.get("translate") else "transcribe"
        keywords = {"language": asked.get("language"), "task": aim} if generation["is_multilingual"] else {}
        arrays[f"tokens/{name}"] = opened(speech.whisper(scratch / name, generation)).generate(
            features_of(speech.voice(0.8, seed)),
            return_timestamps=asked.get("timestamps", True),
            force_unique_generate_call=True,
            # A trained model writes no timestamp after "no timestamps"; random weights do.
            bad_words_ids=None if asked.get("timestamps", True) else TIMES,
            **keywords,
        )[0]
    for name, (generation, config) in speech.TUNED.items():
        tuned = opened(speech.whisper(scratch / name, speech.GENERATION | generation, **config))
        arrays[f"tuned/{name}"] = tuned.generate(
            features_of(speech.voice(0.8)), return_timestamps=True, force_unique_generate_call=True
        )[0]
    arrays["drawn/tokens"] = torch.tensor([by_the_rules(seed) for seed in range(speech.DRAWN)])
    np.savez_compressed(RECORDED / "speech.npz", **{key: one.numpy() for key, one in arrays.items()})


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
