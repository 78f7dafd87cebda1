"""Rank a file's paragraphs by how well they match a query.

Usage: python examples/rerank.py BUNDLE examples/handbook.txt "when should I water the plants"

BUNDLE comes from: attn-export tflite cross-encoder/ms-marco-MiniLM-L6-v2 --int8
"""

import sys
from pathlib import Path

import attn_runtime


def main(bundle: str, text_file: str, query: str) -> None:
    paragraphs = [line for line in Path(text_file).read_text("utf-8-sig").splitlines() if line.strip()]
    for index, score in attn_runtime.load(bundle).rerank(query, paragraphs, truncate=True)[:3]:
        print(f"{score:6.2f}  {paragraphs[index]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
