"""Search sentences by meaning, with only the runtime: this is the part that runs on the Pi.

Usage: python examples/semantic_search.py BUNDLE SENTENCES_FILE QUERY

BUNDLE comes from: attn-export tflite sentence-transformers/all-MiniLM-L6-v2 --int8
"""

import sys
from pathlib import Path

import attn_runtime


def main(bundle: str, sentences_file: str, query: str) -> None:
    sentences = [line for line in Path(sentences_file).read_text("utf-8-sig").splitlines() if line.strip()]
    model = attn_runtime.load(bundle)
    cosines = model.embed(sentences) @ model.embed([query])[0]  # this model's embeddings have length 1
    for index in cosines.argsort()[::-1][:3]:
        print(f"{cosines[index]:.2f}  {sentences[index]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
