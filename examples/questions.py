"""Find the answer to a question in a text of any length.

Usage: python examples/questions.py BUNDLE examples/handbook.txt "Who keeps the spare key?"

BUNDLE comes from: attn-export tflite distilbert/distilbert-base-cased-distilled-squad --int8
"""

import sys
from pathlib import Path

import attn_runtime


def main(bundle: str, text_file: str, question: str) -> None:
    answer = attn_runtime.load(bundle).answer(question, Path(text_file).read_text("utf-8-sig"))
    print(f"{answer.text}  (score {answer.score:.2f}, characters {answer.start} to {answer.end})")


if __name__ == "__main__":
    main(*sys.argv[1:])
