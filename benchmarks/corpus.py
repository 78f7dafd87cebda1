"""English prose that every machine has: Python's own help topics, and the system's licence texts."""

from __future__ import annotations

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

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
