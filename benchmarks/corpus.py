"""Real data that needs no download: Python's help topics, licence texts, and sample photographs."""

import random
import re
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from attn_runtime.arrays import Array

_LICENCES = ("Apache-2.0", "GFDL-1.3", "GPL-3", "MPL-2.0")  # one version of each, so that no text repeats


def sentences(shortest: int = 5, longest: int = 60) -> list[str]:
    """Distinct sentences of that many words, in a fixed shuffled order."""
    files = (Path("/usr/share/common-licenses") / name for name in _LICENCES)
    text = " ".join([*topics.values(), *(file.read_text() for file in files if file.exists())])
    found = {" ".join(part.split()) for part in re.split(r"(?<=[.?!])\s+", text)}
    prose = [one for one in found if re.fullmatch(r"[A-Z][\w ,;()\"'-]+\.", one)]
    chosen = sorted(one for one in prose if shortest <= len(one.split()) <= longest)
    random.Random(0).shuffle(chosen)
    return chosen


def photographs(count: int, held_out: bool) -> Array:
    """Crops, as ViT takes them, of the photographs that scikit-image and scikit-learn ship."""
    from skimage import data, transform
    from sklearn.datasets import load_sample_images

    if held_out:
        photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    else:
        photos = [*load_sample_images().images, data.hubble_deep_field(), data.immunohistochemistry()]
    chance, crops = np.random.default_rng(0), []
    for photo in islice(cycle(photos), count):
        side = int(min(photo.shape[:2]) * chance.uniform(0.6, 1))
        top, left = (chance.integers(size - side + 1) for size in photo.shape[:2])
        crop = transform.resize(photo[top : top + side, left : left + side], (224, 224))
        crops.append(2 * crop[:, :: chance.choice([1, -1])].transpose(2, 0, 1) - 1)
    return np.array(crops, np.float32)
