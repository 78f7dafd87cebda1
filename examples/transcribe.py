"""Write subtitles for a recording, in the SubRip (.srt) format. It needs the `audio` extra.

Usage: python examples/transcribe.py BUNDLE RECORDING

BUNDLE comes from: attn-export tflite openai/whisper-tiny --int8 --calibration FOLDER_OF_RECORDINGS
"""

import sys

import attn_runtime


def clock(seconds: float) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{thousandths:03}"


def main(bundle: str, recording: str) -> None:
    for number, segment in enumerate(attn_runtime.load(bundle).transcribe(recording).segments, 1):
        print(f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{segment.text}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
