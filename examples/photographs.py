"""Say what is in each photograph. It needs Pillow.

Usage: python examples/photographs.py BUNDLE PHOTO...

BUNDLE comes from: attn-export tflite google/vit-base-patch16-224 --int8 --calibration FOLDER_OF_PHOTOS
"""

import sys

import attn_runtime


def main(bundle: str, *photos: str) -> None:
    for index, (label, score) in enumerate(attn_runtime.load(bundle).classify(photos)):
        print(f"{photos[index]}: {label} ({score:.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
