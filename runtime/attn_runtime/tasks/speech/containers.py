"""Find all the audio in a file. libsndfile stops where a header says to, and at the first of joined files."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

CUT, DAMAGED, JOINED = "is cut short", "is damaged", "holds several recordings in a row"
LONGER = "holds more audio than its header says"
STEP = 1 << 20  # bytes that are read at once
_OVERLAP = 32  # no pattern is longer
_WAV, _FLAC, _OGG = rb"R(?:IFF|F64)....WAVE", rb"fLaC[\0\x80]\0\0\x22", rb"OggS\0\x02\0{8}"
_OGG_PAGE, _OGG_PAGE_BYTES = rb"OggS\0[\0-\7]", 65_307
_WAV_PART_BYTES = 1 << 25
# A program that writes WAV to a pipe cannot know the length, and states about 2 or 4 GiB.
_OPEN_ENDED = range(0x7FFF0000, 1 << 32)
_MP3_SYNC = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"  # of layer III, in its three versions
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class Part(NamedTuple):
    """Bytes of the file that libsndfile reads whole, once `header` is put before them."""

    start: int
    end: int
    header: bytes = b""


def read(file: IO[bytes], at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)


def after_id3(file: IO[bytes], at: int) -> int:
    while re.fullmatch(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", tag := read(file, at, 10), re.DOTALL):
        at += 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    return at


def parts_of(file: IO[bytes], faults: list[str]) -> list[Part]:
    size, first = file.seek(0, os.SEEK_END), after_id3(file, 0)
    head = read(file, first, _OVERLAP)
    for signature, split in ((_WAV, _wav_parts), (_FLAC, _flac_parts), (_OGG, _ogg_parts)):
        if re.match(signature, head, re.DOTALL):
            starts = list(_matches(file, signature, first, size))
            if starts[1:]:
                faults.append(JOINED)
            return [part for ends in zip(starts, [*starts[1:], size]) for part in split(file, *ends, faults)]
    # An MP3 has no signature, and one that was taken from a stream starts within a frame.
    is_other = head.startswith((b"FORM", b"RIFX", b"riff", b"caff", b".snd"))
    if not is_other and _next_frame(file, first, min(first + 4096, size)) is not None:
        return _mp3_parts(file, first, size, faults)
    return [Part(0, size)]


def _matches(file: IO[bytes], pattern: bytes, start: int, end: int) -> Iterator[int]:
    for at in range(start, end, STEP):
        found = re.finditer(pattern, read(file, at, min(STEP + _OVERLAP, end - at)), re.DOTALL)
        yield from (at + one.start() for one in found if one.start() < STEP)


def _flac_parts(file: IO[bytes], start: int, end: int, _: list[str]) -> list[Part]:
    return [Part(start, end - 128 if end > 128 and read(file, end - 128, 3) == b"TAG" else end)]


def _ogg_parts(file: IO[bytes], start: int, end: int, faults: list[str]) -> list[Part]:
    last = max(_matches(file, _OGG_PAGE, max(start, end - _OGG_PAGE_BYTES), end), default=start)
    page = read(file, last, 27 + 255).ljust(27, b"\xff")
    if not page[5] & 4 or last + 27 + page[26] + sum(page[27 : 27 + page[26]]) > end:  # 4 marks the end
        faults.append(CUT)
    return [Part(start, end)]


def _chunks(file: IO[bytes], at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name, content's place and stated size of each RIFF chunk from here on."""
    while at + 8 <= end and re.match(rb"[ -~]{4}", head := read(file, at, 8)):
        size = int.from_bytes(head[4:], "little")
        yield head[:4], at + 8, size
        at += 8 + size + size % 2


def _is_metadata(file: IO[bytes], at: int, end: int) -> bool:
    """Whether only chunks and tags lie from here to the end."""
    for name, content, size in _chunks(file, at, end):
        if content + size > end:
            if name == b"LIST" and read(file, content, 4) in (b"INFO", b"adtl"):
                return True  # the file was cut within it
            break
        at = content + size + size % 2
    at = after_id3(file, at)
    return 0 <= at - end <= 1 or (end - at == 128 and read(file, at, 3) == b"TAG")


def _wav_parts(file: IO[bytes], start: int, end: int, faults: list[str]) -> list[Part]:
    chunks = {}
    for name, data, stated in _chunks(file, start + 12, end):
        if name == b"data":
            break
        chunks[name] = read(file, data, min(stated, 256))
    else:
        return [Part(start, end)]  # for libsndfile to explain
    form = chunks.get(b"fmt ", b"")
    if not (frame := int.from_bytes(form[12:14], "little")):
        return [Part(start, end)]
    is_open_ended = stated in _OPEN_ENDED
    if b"ds64" in chunks and stated == 0xFFFFFFFF:
        stated, is_open_ended = int.from_bytes(chunks[b"ds64"][8:16], "little"), False
    last = data + stated
    if last <= end and any(_is_metadata(file, last + pad, end) for pad in {0, stated % 2}):
        return [Part(start, end)]
    tags = _matches(file, rb"LIST|id3 |ID3|TAG", last if last <= end else max(data, end - STEP), end)
    found = next((at for at in tags if _is_metadata(file, at, end)), end)
    if not is_open_ended and (found < last or found >= last + frame):
        faults.append(CUT if found < last else LONGER)
    # In parts, since a header cannot state more than 4 GiB.
    step, parts = _WAV_PART_BYTES // frame * frame, []
    for at in range(data, found, step):
        size = min(step, found - at)
        header = struct.pack("<4sI8sI", b"RIFF", 20 + len(form) + size, b"WAVEfmt ", len(form))
        parts.append(Part(at, at + size, header + form + struct.pack("<4sI", b"data", size)))
    return parts


class _Frame(NamedTuple):
    size: int
    layout: tuple[int, bool]  # the rate, and whether it is mono
    tag: int  # where in it a Xing tag would be, which states the number of frames


def _frame(head: bytes) -> _Frame | None:
    if len(head) < 4 or not re.match(_MP3_SYNC, head):
        return None
    version, is_mono = head[1] >> 3 & 3, head[3] >> 6 == 3
    rate = (44_100, 48_000, 32_000, 0)[head[2] >> 2 & 3] >> {3: 0, 2: 1, 0: 2}[version]
    if version == 3:
        size, tag = 144_000 * _MPEG1_KILOBITS[head[2] >> 4], 21 if is_mono else 36
    else:
        size, tag = 72_000 * _MPEG2_KILOBITS[head[2] >> 4], 13 if is_mono else 21
    return _Frame(size // rate + (head[2] >> 1 & 1), (rate, is_mono), tag) if size and rate else None


def _next_frame(file: IO[bytes], start: int, end: int) -> int | None:
    """The first of four MP3 frames in a row. Fewer come about by chance."""
    for candidate in _matches(file, _MP3_SYNC, start, end):
        at = candidate
        layouts: list[tuple[int, bool]] = []
        while len(layouts) < 4 and (frame := _frame(read(file, at, 4))):
            at += frame.size
            layouts.append(frame.layout)
        if len(layouts) == 4 and len(set(layouts)) == 1:
            return candidate
    return None


def _mp3_parts(file: IO[bytes], at: int, end: int, faults: list[str]) -> list[Part]:
    starts: list[int] = []
    counts: list[int] = []
    layout, last = None, at
    while at < end:
        head = read(file, at, 48)
        if not (frame := _frame(head)):
            tagged = after_id3(file, at)
            following = _next_frame(file, last + 1 if tagged == at and starts else tagged, end)
            if following is None:
                break
            if starts and tagged == at and not head.startswith((b"TAG", b"APETAGEX")):
                faults.append(DAMAGED)
                layout = None  # the decoder may give up here, so another part starts
            at = following
            continue
        if frame.layout != layout or _stated_frames(head, frame) is not None:
            if layout or (starts and _stated_frames(head, frame) is not None):
                faults.append(JOINED)
            starts.append(at)
            counts.append(0)
        counts[-1] += 1
        layout, last, at = frame.layout, at, at + frame.size
    if at > end:
        faults.append(CUT)
    ends = [*starts[1:], min(at, end)]
    parts = [_mp3_part(file, *one, faults) for one in zip(starts, ends, counts)]
    return [Part(0, end)] if parts == [Part(starts[0], end)] else parts


def _stated_frames(head: bytes, frame: _Frame) -> int | None:
    tag = head[frame.tag : frame.tag + 12].ljust(12, b"\0")
    if tag[:4] not in (b"Xing", b"Info"):
        return None
    return int.from_bytes(tag[8:], "big") if tag[7] & 1 else 0


def _mp3_part(file: IO[bytes], start: int, end: int, count: int, faults: list[str]) -> Part:
    """libsndfile needs the true number of frames. Else it estimates it from the first, and stops there."""
    head = read(file, start, 48)
    frame = _frame(head)
    stated = _stated_frames(head, frame) if frame else None
    if stated and stated not in (count - 1, count):  # encoders differ on whether the tag's own frame counts
        faults.append(CUT if stated > count else LONGER)
    if stated and stated >= count - 1:
        return Part(start, end)
    first = bytes([head[0], head[1] | 1, head[2] & 0x0C | 0x90, head[3]])  # no checksum; room for the tag
    own = _frame(first)
    assert own
    tag = first.ljust(own.tag, b"\0") + struct.pack(">4sII", b"Xing", 1, count)
    return Part(start, end, tag.ljust(own.size, b"\0"))
