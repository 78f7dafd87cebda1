"""Search a text of any length by meaning, with only the runtime: this is the part that runs on the Pi.

Usage: python examples/semantic_search.py BUNDLE examples/handbook.txt "my board will not start"

BUNDLE comes from: attn-export tflite sentence-transformers/all-MiniLM-L6-v2 --int8
"""

import sys
from pathlib import Path

import numpy as np

import attn_runtime


def main(bundle: str, text_file: str, query: str) -> None:
    model = attn_runtime.load(bundle)
    lines = Path(text_file).read_text("utf-8-sig").splitlines()
    # A paragraph that is too long for one vector becomes several chunks.
    found = [
        (number, chunk)
        for number, line in enumerate(lines, 1)
        for chunk in model.embed_chunks(line, normalize=True)
    ]
    (wanted,) = model.embed([query], normalize=True)
    cosines = np.array([chunk.embedding @ wanted for _, chunk in found])
    for index in cosines.argsort()[::-1][:3]:
        number, chunk = found[index]
        print(f"{cosines[index]:.2f}  line {number}, column {chunk.start + 1}: {chunk.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
