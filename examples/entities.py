"""List the people, places and organisations in a text of any length.

Usage: python examples/entities.py BUNDLE examples/handbook.txt

BUNDLE comes from: attn-export tflite dslim/bert-base-NER --int8
"""

import sys
from pathlib import Path

import attn_runtime


def main(bundle: str, text_file: str) -> None:
    for entity in attn_runtime.load(bundle).entities(Path(text_file).read_text("utf-8-sig")):
        print(f"{entity.start:6}  {entity.label:5} {entity.score:.2f}  {entity.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
