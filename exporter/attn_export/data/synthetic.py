"""Made-up inputs: what a bundle stores, and what checks parity when the user gave no data."""

from collections.abc import Iterator, Mapping
from importlib.resources import files
from itertools import count

import numpy as np

from attn_export.data.profile import Level
from attn_export.data.spectrogram import takes_audio
from attn_export.data.synthetic_speech import speech_sample
from attn_export.model.original import Original, TextItem
from attn_runtime import inputs
from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.generation import Generation
from attn_runtime.bundle.signature import Lengths, Role, TensorSpec
from attn_runtime.bundle.task import Images, Text
from attn_runtime.tasks import images
from attn_runtime.tasks.items import token_limit

_FEWEST_TOKENS_A_SENTENCE, _MOST_SENTENCES = 8, 2048
DECODED_TOKENS = 144  # past the cache's first static size


def synthetic_samples(
    original: Original, seed: int, profile: Mapping[str, Level] | None = None, amplitude: float = 1.0
) -> Iterator[Arrays]:
    """An endless stream that visits each graph in turn, with padding in every other round.

    Values are at the `profile`'s level, with its spread times `amplitude`. A text model gets prose,
    an image model gets pictures, and an audio model gets a voice.
    """
    random, signature = np.random.default_rng(seed), original.signature
    graphs = (
        [(min(DECODED_TOKENS, original.longest_sample),)] if original.longest_sample else signature.graphs
    )
    for turn in count():
        for graph in graphs:
            if takes_audio(original.task.preprocessor):
                yield speech_sample(original, graph, _sentences(), random)
                continue
            takes_padding = not isinstance(original.task, Generation)  # there id 0 is a token like any other
            real_share = random.uniform(0.5, 1) if turn % 2 and takes_padding else 1.0
            sample = _from_prose(original, graph, random) or {
                spec.name: _draw(original, spec, graph, (profile or {}).get(spec.name), amplitude, random)
                for spec in signature.inputs
            }
            for spec in signature.inputs:
                _clear_padding(original, spec, sample[spec.name], real_share)
            yield sample


def _sentences() -> list[str]:
    return files(__package__).joinpath("prose.txt").read_text("utf-8").splitlines()


def _from_prose(original: Original, graph: Lengths, random: np.random.Generator) -> Arrays | None:
    if original.read_text is None:
        return None
    signature, sentences = original.signature, _sentences()
    length = graph[0] if graph else token_limit(signature)
    text = " ".join(random.choice(sentences, min(length // _FEWEST_TOKENS_A_SENTENCE + 1, _MOST_SENTENCES)))
    item: TextItem = text
    settings = original.task.preprocessor
    if (
        isinstance(settings, Text)
        and settings.pairs != "refused"
        and (settings.pairs == "expected" or random.random() < 0.25)
    ):
        # The query is short, so that both texts are in the shortest graph. Half of them match the text.
        words = (text if random.random() < 0.5 else str(random.choice(sentences))).split()
        item = (" ".join(words[: min(max(length // 5, 1), 10)]), text)
    sample = next(original.read_text([item], []), None)
    if sample is None:
        return None
    padded = inputs.pad(signature, inputs.validate(signature, sample)[0], signature.graphs[-1])
    return inputs.trim(signature, signature.inputs, padded, graph)


def _draw(
    original: Original,
    spec: TensorSpec,
    graph: Lengths,
    level: Level | None,
    amplitude: float,
    random: np.random.Generator,
) -> Array:
    shape = original.signature.shape(spec, 1, graph)
    settings = original.task.preprocessor
    values: Array
    if spec.role is Role.MASK:
        values = np.ones(shape)
    elif isinstance(settings, Images) and settings.low:
        values = images.scaled(settings, _picture(*images.size_of(settings, spec), amplitude, random)[None])
    elif level:
        values = level.draw(shape, random, amplitude)
    elif spec.limit or np.dtype(spec.dtype).kind != "f":
        values = random.integers(0, spec.limit or (256 if spec.dtype == "uint8" else 2), shape)
    else:
        values = amplitude * (
            random.random(shape) if original.uniform_inputs else random.standard_normal(shape)
        )
    return values.astype(spec.dtype)


def _picture(height: int, width: int, channels: int, amplitude: float, random: np.random.Generator) -> Array:
    """Noise with a photograph's spectrum, which falls with frequency, and more brightness than colour."""
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 1 / max(height, width)
    noise = random.standard_normal((channels + 1, height, width))
    fields = np.fft.irfft2(np.fft.rfft2(noise) / frequencies**1.2, (height, width))
    picture = np.moveaxis(fields[0] + 0.4 * fields[1:], 0, -1)
    return np.clip(np.rint(120 + amplitude * 60 * picture / picture.std()), 0, 255)


def _clear_padding(original: Original, spec: TensorSpec, values: Array, real_share: float) -> None:
    padded = {axis.name for axis in original.signature.axes if axis.pads}
    axes = [at for at, name in spec.length_axes.items() if name in padded]
    if values.ndim > 1 and (spec.role is Role.MASK or spec.limit):
        axes = [-1]
    for at in axes[:1]:
        tokens_first = np.moveaxis(values, at, 0)
        tokens_first[max(round(len(tokens_first) * real_share), 1) :] = 0
