"""Choose the next token. Nothing here sorts the vocabulary, which would take as long as the model's step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

_COLDEST = 1e-20  # below this, dividing by the temperature leaves float32's range; it is greedy anyway
_HOTTEST = 1e20
_MOST_PENALTY = 1e6
_BLOCK = 256


def require_whole(name: str, value: Any, least: int) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least
    ):
        raise AttnError(f"{name} is {value!r:.40}; expected a whole number from {least} up.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class Sampler:
    """The repetition penalty, the temperature, top-k, top-p and min-p, in transformers' order.

    Equal logits stay or go together.
    """

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> None:
        if temperature is not None and not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise AttnError(f"temperature is {temperature!r:.40}; expected a number from 0 (greedy) up.")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise AttnError(f"top_p is {top_p!r:.40}; expected a number above 0, up to 1.")
        if min_p is not None and not (_is_number(min_p) and 0 <= min_p <= 1):
            raise AttnError(f"min_p is {min_p!r:.40}; expected a number from 0 to 1.")
        penalty = 1 if repetition_penalty is None else repetition_penalty
        if not (_is_number(penalty) and 1 / _MOST_PENALTY <= penalty <= _MOST_PENALTY):
            raise AttnError(
                f"repetition_penalty is {penalty!r:.40}; expected a positive number, such as 1.1."
            )
        require_whole("top_k", top_k, 1)
        require_whole("seed", seed, 0)
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None and min_p is None else 1
        self._temperature, self._top_k, self._top_p = min(float(temperature), _HOTTEST), top_k, top_p or 1
        self.is_seeded = seed is not None
        self._random = np.random.default_rng(seed)
        self._min_p, self._penalty, self._seen = min_p or 0, np.float32(penalty), np.zeros(0, int)

    def note(self, tokens: Sequence[int]) -> None:
        """These count as written, for the penalty."""
        if self._penalty != 1:
            self._seen = np.union1d(self._seen, tokens)

    def __call__(self, logits: Array) -> int:
        if self._seen.size:
            seen, logits = logits[self._seen], logits.copy()
            logits[self._seen] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        token = self._choose(logits)
        self.note([token])
        return token

    def _choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise AttnError("the model's logits hold NaN or infinity. Run `check`, or use another --variant.")
        if self._temperature < _COLDEST:
            return best
        if self._top_k and self._top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            return int(ids[self._draw(logits[ids] - logits[best])])
        return self._draw(logits - logits[best])

    def _draw(self, logits: Array) -> int:
        """A token is within top-p if the likelier ones hold less than that share of the weight.

        So draw, and test only the token drawn. If it fails then so do all that are no likelier, and the
        next draw is among the rest. Those that pass keep their odds against each other.
        """
        weights = np.exp(logits / np.float32(self._temperature))
        allowed = self._top_p * float(weights.sum()) if self._top_p < 1 else None
        if self._min_p:  # the likeliest token's weight is 1
            weights[weights < self._min_p] = 0
        if allowed is None:
            return self._pick(weights)
        ids = np.arange(len(weights))
        while True:
            at = self._pick(weights)
            likelier = np.flatnonzero(weights > weights[at])
            weights = weights[likelier]
            if float(weights.sum()) < allowed:
                return int(ids[at])
            ids = ids[likelier]

    def _pick(self, weights: Array) -> int:
        """An index, with odds in proportion to its weight. Running sums are slow, so a block comes first."""
        start = 0
        if len(weights) > _BLOCK:
            start = _BLOCK * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        sums = weights[start : start + _BLOCK].astype(np.float64).cumsum()
        return start + int(sums.searchsorted(self._random.random() * sums[-1], "right"))
