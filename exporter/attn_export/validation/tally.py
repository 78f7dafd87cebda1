"""Add up two models' answers against the labels, in memory that does not grow with their number."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from attn_export.validation.metrics import Metric
from attn_export.validation.score import ACCURACY, CHANCE, Change, ClassScore, Score
from attn_runtime.arrays import Array

MAX_CHANGES = 100


class Tally:
    def __init__(self, metric: Metric, classes: Sequence[str]) -> None:
        self.metric, self._classes = metric, classes
        self.samples = self._answers = self._changed = self._better = self._worse = 0
        self._totals = np.zeros(2)  # right answers, or absolute errors: the original's and the file's
        self._moments = np.zeros(2)  # the sum of the samples' differences in error, and of their squares
        self._by_class: list[Counter[int]] = [Counter() for _ in range(4)]  # all, right twice, changed
        self._changes: list[tuple[float, int, Change]] = []

    def add(self, sample: int, file: str | None, label: Array, real: Array, outputs: Sequence[Array]) -> None:
        """`outputs` are the original's and the file's. `real` is False for their values at padding."""
        truth = self.metric.truth(label, outputs[0].shape)
        is_real = real if real.shape == truth.shape else real[..., 0]
        places = np.flatnonzero(is_real & ~np.isnan(truth))
        if not places.size:
            return
        truth, before, after = (
            np.ravel(one)[places].astype(np.float64) for one in (truth, *map(self.metric.answers, outputs))
        )
        self.samples, self._answers = self.samples + 1, self._answers + places.size
        if self.metric.name == ACCURACY:
            owners = truth if self.metric.is_by_class else places % outputs[0].shape[-1]
            weight, at = -float(sample), self._add_answers(owners.astype(int), truth, before, after)
        else:
            errors = np.array([np.abs(one - truth).sum() for one in (before, after)])
            self._totals += errors
            self._moments += (errors[1] - errors[0]) ** np.array([1, 2])
            at = int(np.abs(after - before).argmax())
            weight = float(abs(after[at] - before[at]))
        if before[at] != after[at]:
            texts = (
                self._text(one[at], places[at] % (outputs[0].shape or (1,))[-1])
                for one in (truth, before, after)
            )
            push = heapq.heappush if len(self._changes) < MAX_CHANGES else heapq.heappushpop
            push(self._changes, (weight, sample, Change(sample, file, *texts)))

    def _add_answers(self, owners: Array, truth: Array, before: Array, after: Array) -> int:
        """Returns where the first changed one is."""
        chosen = [np.ones(len(truth), bool), before == truth, after == truth, before != after]
        for counter, mask in zip(self._by_class, chosen, strict=True):
            counter.update(owners[mask].tolist())
        _, right, still_right, changed = (int(mask.sum()) for mask in chosen)
        self._totals += right, still_right
        self._changed += changed
        self._better, self._worse = self._better + (still_right > right), self._worse + (still_right < right)
        return int(chosen[-1].argmax())

    def _name(self, index: int) -> str:
        return self._classes[index] if 0 <= index < len(self._classes) else str(index)

    def _text(self, value: float, column: int) -> str:
        if self.metric.name != ACCURACY:
            return f"{value:.6g}"
        if self.metric.is_by_class:
            return self._name(int(value))
        return self._name(column) if value else f"not {self._name(column)}"

    def _p_value(self) -> float:
        """Paired by sample: McNemar's exact test for accuracy, and Student's t-test for errors."""
        from scipy import stats  # takes half a second

        if self.metric.name == ACCURACY:
            trials = self._better + self._worse
            return float(stats.binomtest(self._better, trials).pvalue) if trials else 1.0
        count, (total, squares) = self.samples, self._moments
        if count < 2 or not total:
            return 1.0
        spread = math.sqrt(max(squares - total**2 / count, 0) * count / (count - 1))
        return float(2 * stats.t.sf(abs(total) / spread, count - 1)) if spread else 0.0

    def score(self, refused: int) -> Score:
        (counts, right, still_right, changed), p_value = self._by_class, self._p_value()
        worst_first = sorted(changed, key=lambda one: (still_right[one] - right[one], one))
        original, exported = (self._totals / self._answers).tolist()
        return Score(
            self.metric.name,
            original,
            exported,
            self.samples,
            self._changed,
            p_value,
            p_value > CHANCE,
            refused,
            tuple(
                ClassScore(self._name(one), counts[one], right[one], still_right[one]) for one in worst_first
            ),
            tuple(change for _, _, change in sorted(self._changes, reverse=True)),
        )
