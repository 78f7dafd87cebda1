"""Divide a stream of samples at random, so that parity is checked on ones that shaped nothing."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from attn_export.data.dataset import Data
from attn_export.data.samples import sample_bytes, samples_of
from attn_export.data.synthetic import synthetic_samples
from attn_export.model.original import Original
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Role
from attn_runtime.errors import AttnError

HOLD_OUT_ONE_IN, MIN_HELD_OUT, MAX_HELD_OUT, MAX_TUNING, SYNTHETIC = 5, 2, 64, 16, 16
HELD_OUT_BYTES = 32 << 20
MAX_DECODED, MAX_DECODED_TUNING = 12, 4  # a decoder is judged on every token, one step at a time
USER, MADE_UP = "user", "synthetic"


@dataclass(frozen=True)
class Split:
    held_out: tuple[Arrays, ...]
    tuning: tuple[Arrays, ...]  # some of the others, for choices that need the model's output
    typical: tuple[Arrays, ...]  # those of both that are the user's
    origin: str  # of `held_out`
    calibration: int  # how many others there were
    notes: tuple[str, ...] = ()
    digests: frozenset[bytes] = frozenset()  # of all the user's


def digest_of(sample: Arrays) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in sample.values())).digest()[:12]


def _distinct(data: Data, original: Original, notes: list[str], digests: set[bytes]) -> Iterator[Arrays]:
    """A repeated sample could otherwise land on both sides."""
    first_values: set[tuple[str, float]] = set()
    varies = False
    for sample in samples_of(data, original, notes):
        digest = digest_of(sample)
        if digest not in digests:
            digests.add(digest)
            if not varies:
                first_values |= {
                    (name, end) for name, one in sample.items() for end in (one.min(), one.max())
                }
                varies = len(first_values) > len(sample)
            yield sample
    if not varies:
        raise AttnError(
            f"{data.label} holds {'one constant value' if digests else 'no whole sample'}; "
            "expected typical inputs of the model. Give real data, or leave --calibration out."
        )


def split[Result](
    data: Data | None, original: Original, seed: int, use: Callable[[Iterable[Arrays]], Result]
) -> tuple[Result, Split]:
    """Stream the samples that are not held out through `use`. Returns its result, and the division."""
    decodes = any(spec.role is Role.LOGITS for spec in original.signature.outputs)
    most, most_tuning = (MAX_DECODED, MAX_DECODED_TUNING) if decodes else (MAX_HELD_OUT, MAX_TUNING)
    capacity = int(np.clip(HELD_OUT_BYTES // sample_bytes(original.signature), MIN_HELD_OUT, most))
    spare, count = min(most_tuning, capacity), 0
    notes: list[str] = []
    digests: set[bytes] = set()
    held_out: list[Arrays] = []
    tuning: list[Arrays] = []

    def others() -> Iterator[Arrays]:
        # Each sample draws a number, and the highest are held out, so the order of the data does not matter.
        nonlocal count
        random = np.random.default_rng(seed)
        highest: list[tuple[float, int, Arrays]] = []
        for count, sample in enumerate(_distinct(data, original, notes, digests) if data else (), 1):
            heapq.heappush(highest, (random.random(), count, sample))
            if len(highest) > capacity + spare:
                yield heapq.heappop(highest)[2]
        ranked = [sample for _, _, sample in sorted(highest, reverse=True)]
        size = int(np.clip(count // HOLD_OUT_ONE_IN, MIN_HELD_OUT, capacity))
        held_out.extend(ranked[:size])
        tuning.extend(ranked[size : size + spare])
        yield from ranked[size:]

    stream = others()
    result = use(stream)
    for _ in stream:  # `use` need not read any
        pass

    made_up, own, typical = synthetic_samples(original, seed), len(held_out), (*held_out, *tuning)
    wanted = max(min(SYNTHETIC, capacity), MIN_HELD_OUT * len(original.signature.graphs))
    held_out += islice(made_up, max(MIN_HELD_OUT - own, 0) if own else wanted)
    origin = USER if own == len(held_out) else f"{USER} and {MADE_UP}" if own else MADE_UP
    return result, Split(
        tuple(held_out),
        tuple(tuning or islice(made_up, spare)),
        typical,
        origin,
        count - own,
        tuple(notes),
        frozenset(digests),
    )
